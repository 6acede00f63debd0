# @package hydra.sweeper
defaults:
  - tune/next@_here_
  - _self_

params:
  train.popularity: interval(0.3, 1)
