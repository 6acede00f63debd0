# @package _global_
# 16-bit rows that are rounded stochastically: mem_quant with precision=fp16_sr.
defaults:
  - override /precision: fp16_sr
  - _self_

method:
  name: mem_quant
