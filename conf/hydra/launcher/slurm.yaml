# Each job gets a GPU for four hours. One that runs out of time is requeued, and resumes.
# Needs the `slurm` extra.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
max_num_timeout: 10
