"""The top N items for each of some queries, on the host or on a GPU; and the quality of lists."""
