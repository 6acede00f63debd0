# @package _global_
# What each of MASCOT's ideas adds, beside two simpler rules.
defaults:
  - override /train: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: fp32,mem_quant,switching,mascot,mascot_capped,busiest,stochastic
