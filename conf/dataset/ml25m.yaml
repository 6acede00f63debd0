# MovieLens 25M, from data_dir or downloaded to it.
name: ml25m
