"""How rows are kept: number formats, groups and tables."""
