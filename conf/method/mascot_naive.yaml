# mascot without its index cache, to measure what the cache is worth.
name: mascot_naive
