# @package _global_
# GRPO on Geometry3K with a 7B vision-language model, for eight 80 GB GPUs. NOT RUN yet: it has only passed the dry run.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: geometry3k
  train_files: data/geometry3k/train.jsonl
  val_files: data/geometry3k/test.jsonl
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 2048
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-VL-7B-Instruct
  actor:
    ppo_mini_batch_size: 64
    use_kl_loss: true
    kl_loss_coef: 0.01
    optim:
      lr: 1e-6
  rollout:
    name: vllm
    n: 8
    gpu_memory_utilization: 0.6

algorithm:
  adv_estimator: grpo

trainer:
  experiment_name: geometry3k_grpo_7b
  device: cuda
  n_gpus_per_node: 8
  total_epochs: 15
  test_freq: 10
  save_freq: 10
  max_actor_ckpt_to_keep: 2
