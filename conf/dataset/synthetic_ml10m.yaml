# Synthetic ratings in the shape of MovieLens 10M.
name: synthetic_ml10m
