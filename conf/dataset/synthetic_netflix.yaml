# Synthetic ratings in the shape of the Netflix Prize data.
name: synthetic_netflix
