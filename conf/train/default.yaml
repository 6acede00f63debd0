# Biases and standardised ratings: the recipe for an accurate model.
defaults:
  - /recipes/default@_here_
