# The Netflix Prize data, from data_dir/netflix. The probe is the test set.
name: netflix
