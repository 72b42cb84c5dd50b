# @package _global_
# PPO on GSM8K with verl's published settings, for one GPU or more. NOT RUN yet: it has only passed the dry run.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: gsm8k
  train_files: data/gsm8k/train.jsonl
  val_files: data/gsm8k/test.jsonl
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 512

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-0.5B-Instruct
  actor:
    ppo_mini_batch_size: 64
    optim:
      lr: 1e-6
  rollout:
    name: vllm
    gpu_memory_utilization: 0.4

critic:
  optim:
    lr: 1e-5

trainer:
  experiment_name: gsm8k_ppo
  device: cuda
  total_epochs: 15
  test_freq: 10
  save_freq: 10
  max_actor_ckpt_to_keep: 2
  max_critic_ckpt_to_keep: 2
