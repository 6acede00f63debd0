"""Top-N scoring on the CPU or a GPU, and the metrics that measure the resulting lists."""
