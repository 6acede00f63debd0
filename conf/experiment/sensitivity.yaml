# @package _global_
# MASCOT's sensitivity to its sample share and interval.
defaults:
  - override /train: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method.sample: 0.01,0.05,0.1,0.2,0.5,1.0
      method.interval: 1,2,4,8
