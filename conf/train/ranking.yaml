# A softmax over sampled negatives: the recipe for a top 10, from clicks, purchases or plays.
defaults:
  - /recipes/ranking@_here_
