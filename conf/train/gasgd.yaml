# The set-up of the GASGD paper.
defaults:
  - /recipes/gasgd@_here_
