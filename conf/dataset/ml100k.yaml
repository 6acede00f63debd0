# MovieLens 100K, from data_dir or downloaded to it.
name: ml100k
