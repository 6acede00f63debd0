# MovieLens 1M, from data_dir or downloaded to it.
name: ml1m
