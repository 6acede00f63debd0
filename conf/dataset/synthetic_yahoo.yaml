# Synthetic ratings in the shape of Yahoo! Music.
name: synthetic_yahoo
