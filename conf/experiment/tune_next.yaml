# @package _global_
# Optuna looks for the highest validation NDCG. `experiment=tune train=next` comes here.
defaults:
  - override /train: next
  - override /hydra/sweeper: optuna

dataset:
  valid_fraction: 0.1
train:
  patience: 3

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    study_name: ndcg
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      train.temperature: tag(log, interval(0.06, 0.5))
      train.lr: tag(log, interval(0.5, 3))
