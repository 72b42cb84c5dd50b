# @package _global_
# The arithmetic task with GRPO, which needs no critic. For a CPU.
defaults:
  - /recipes/arithmetic_ppo
  - _self_

algorithm:
  adv_estimator: grpo

trainer:
  experiment_name: arithmetic_grpo
