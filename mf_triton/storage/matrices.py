"""The module in which the pickles of version 2 look for `Matrix`."""

from mf_triton.model.matrices import Matrix  # noqa: F401
