# @package hydra.sweeper
# The lowest RMSE.
direction: minimize
study_name: rmse
params:
  train.lr: tag(log, interval(0.005, 0.1))
  train.reg: tag(log, interval(0.005, 0.2))
