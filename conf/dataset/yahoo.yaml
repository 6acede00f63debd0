# Yahoo! Music (KDD Cup 2011, track 1), from data_dir/yahoo.
name: yahoo
