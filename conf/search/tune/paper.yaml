# @package hydra.sweeper
defaults:
  - tune/default@_here_
