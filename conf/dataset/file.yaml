# Your own ratings: set dataset.path, and dataset.test_path if you have a test set.
name: file
