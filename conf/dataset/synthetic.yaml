# A million synthetic ratings.
name: synthetic
