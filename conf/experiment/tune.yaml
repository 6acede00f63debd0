# @package _global_
# Optuna looks for the best validation metric, in the ranges that conf/search/tune has for the recipe.
# Needs the `tune` extra.
defaults:
  - override /hydra/sweeper: optuna

dataset:
  valid_fraction: 0.1

train:
  patience: 3

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
