# @package _global_
# DAPO on MATH with a 32B model, for eight nodes of eight 80 GB GPUs. NOT RUN yet: it has only passed the dry run.
# Start it on a Ray cluster, from a folder that every node sees.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: math
  train_files: data/math/train.jsonl
  val_files: data/math/test.jsonl
  train_batch_size: 512
  max_prompt_length: 2048
  max_response_length: 8192
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-32B
  actor:
    # With an eighth of the layers' weights on each GPU, they stay gathered, and gradients are reduced once.
    tensor_model_parallel_size: 4
    pipeline_model_parallel_size: 2
    ppo_mini_batch_size: 32
    clip_ratio_high: 0.28
    clip_ratio_c: 10
    optim:
      lr: 1e-6
      lr_warmup_steps: 10
      weight_decay: 0.1
  rollout:
    name: vllm
    n: 16
    tensor_model_parallel_size: 4
    gpu_memory_utilization: 0.7

algorithm:
  adv_estimator: grpo
  filter_groups:
    enable: true
    metric: acc
    max_num_gen_batches: 10

reward:
  reward_manager:
    name: dapo
  reward_kwargs:
    max_resp_len: ${data.max_response_length}
    overlong_buffer_cfg:
      enable: true
      len: 2048
      penalty_factor: 1.0

trainer:
  experiment_name: math_dapo_32b
  device: cuda
  nnodes: 8
  n_gpus_per_node: 8
  total_epochs: 10
  test_freq: 5
  save_freq: 5
  max_actor_ckpt_to_keep: 2
