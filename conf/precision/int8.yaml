# @package _global_
precision: int8
