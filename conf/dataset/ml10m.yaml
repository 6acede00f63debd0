# MovieLens 10M, from data_dir or downloaded to it.
name: ml10m
