# @package _global_
# The methods compared.
defaults:
  - override /train: paper

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: fp32,mem_quant,switching,mascot,mascot_naive,mpt,muppet,afp
