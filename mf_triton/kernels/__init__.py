"""The back end interface and its two implementations: `triton` for a GPU, and `cpu` in Numba."""
