# @package _global_
# The index cache against a search in global memory. On a CPU they are the same code.
defaults:
  - override /train: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: mascot,mascot_naive
      method.groups: 1,10,50,100,200,500
