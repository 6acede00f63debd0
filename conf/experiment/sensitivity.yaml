# @package _global_
# MASCOT's sensitivity to its sample share, interval and threshold.
defaults:
  - override /train: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method.sample: 0.01,0.05,0.2
      method.interval: 1,2,4
      method.threshold: 2,5,20
