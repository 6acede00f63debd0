"""Writing the benchmarks' results into the manual."""
