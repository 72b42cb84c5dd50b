# @package _global_
# GRPO on MATH with a 7B model, for eight 80 GB GPUs. NOT RUN yet: it has only passed the dry run.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: math
  train_files: data/math/train.jsonl
  val_files: data/math/test.jsonl
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 2048
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-7B-Instruct
  actor:
    ppo_mini_batch_size: 64
    use_kl_loss: true
    optim:
      lr: 1e-6
  rollout:
    name: vllm
    n: 8
    gpu_memory_utilization: 0.6

algorithm:
  adv_estimator: grpo

trainer:
  experiment_name: math_grpo_7b
  device: cuda
  n_gpus_per_node: 8
  total_epochs: 10
  test_freq: 10
  save_freq: 10
  max_actor_ckpt_to_keep: 2
