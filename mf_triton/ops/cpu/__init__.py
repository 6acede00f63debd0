"""The CPU back end: vectorised Numba kernels on conflict-free blocks."""
