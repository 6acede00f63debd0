# @package _global_
# The three ways to find a row on a GPU. The index cache is in registers with one warp, and in
# shared memory with four. On a CPU they are all the same code.
defaults:
  - override /train: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method.lookup: cache,search,direct
      train.warps: 1,4
      method.groups: 1,10,50,100,200,500
