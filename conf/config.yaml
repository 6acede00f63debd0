# Every setting's default is in mf_triton/settings.py; `mf-triton --cfg job` prints them all.
defaults:
  - schema
  - dataset: synthetic
  - precision: fp16
  - method: mascot
  - train: default
  - distributed: none
  - _self_
  - experiment: null
  - optional search: ${experiment}/${train}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

tracking:
  experiment: ${oc.env:MLFLOW_EXPERIMENT_NAME,mf_triton}

hydra:
  output_subdir: null  # A run writes `.hydra/` itself, once it knows that the folder is its own.
  job:
    name: mf_triton
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
    subdir: ${hydra.job.num}
  callbacks:
    sweep:
      _target_: mf_triton.experiment.sweep.SweepCallback
