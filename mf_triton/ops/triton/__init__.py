"""The GPU back end: Triton kernels. Importing this package imports Triton."""
