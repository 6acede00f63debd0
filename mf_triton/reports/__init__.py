"""Finding finished runs, comparing them, and the figures and tables of a report."""
