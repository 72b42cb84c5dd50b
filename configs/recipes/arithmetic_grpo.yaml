# @package _global_
# GRPO on two-digit sums and differences, for a CPU.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: arithmetic
  train_files: data/arithmetic/train.jsonl
  val_files: data/arithmetic/test.jsonl
  train_batch_size: 8
  max_prompt_length: 64
  max_response_length: 16

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 1e-5
  rollout:
    n: 8

algorithm:
  adv_estimator: grpo

reward:
  custom_reward_function:
    path: pkg://reward.arithmetic

trainer:
  experiment_name: arithmetic_grpo
  total_training_steps: 12
  test_freq: 6
  max_actor_ckpt_to_keep: 1
  validation_data_dir: ${trainer.default_local_dir}/validation
