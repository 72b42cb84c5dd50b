# @package _global_
# The arithmetic task with PPO and a critic, for a CPU.
defaults:
  - /recipes/arithmetic_grpo
  - _self_

algorithm:
  adv_estimator: gae

critic:
  model:
    enable_gradient_checkpointing: false
  optim:
    lr: 3e-5

trainer:
  experiment_name: arithmetic_ppo
  max_critic_ckpt_to_keep: 1
