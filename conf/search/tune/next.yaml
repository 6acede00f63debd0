# @package hydra.sweeper
# The highest NDCG.
direction: maximize
study_name: ndcg
params:
  train.temperature: tag(log, interval(0.06, 0.5))
  train.lr: tag(log, interval(0.5, 3))
