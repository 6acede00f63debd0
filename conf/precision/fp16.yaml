# @package _global_
precision: fp16
