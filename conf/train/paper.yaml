# The set-up of the MASCOT paper, in which precision matters most.
defaults:
  - /recipes/paper@_here_
