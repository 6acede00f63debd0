"""What a back end must do, and the two that do it: `triton` for a GPU and `cpu` in Numba."""
