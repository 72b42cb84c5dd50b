# @package _global_
# GRPO with the curriculum, on prompts that are mostly too easy or too hard for a tiny model. For a CPU.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: tables
  train_files: data/tables/train.jsonl
  val_files: data/tables/test.jsonl
  train_batch_size: 8
  max_prompt_length: 16
  max_response_length: 5

actor_rollout_ref:
  model:
    path: data/tables/model
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 5e-4
  rollout:
    n: 8

algorithm:
  adv_estimator: grpo
  curriculum:
    enable: true

reward:
  custom_reward_function:
    path: pkg://reward.arithmetic

trainer:
  experiment_name: tables_curriculum
  total_training_steps: 96
  test_freq: 16
