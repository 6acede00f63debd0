# @package _global_
# What each user picks next: ranking, with the order of events, recent popularity and repeats.
defaults:
  - /recipes/next@train
  - _self_

dataset:
  split: latest
