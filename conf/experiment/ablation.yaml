# @package _global_
# What each of MASCOT's ideas adds.
defaults:
  - override /train: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: fp32,mem_quant,switching,mascot
