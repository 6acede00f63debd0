# @package _global_
# Optuna looks for the lowest validation RMSE. Needs the `tune` extra.
defaults:
  - override /hydra/sweeper: optuna

dataset:
  valid_fraction: 0.1
train:
  patience: 3

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    study_name: rmse
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      train.lr: tag(log, interval(0.005, 0.1))
      train.reg: tag(log, interval(0.005, 0.2))
