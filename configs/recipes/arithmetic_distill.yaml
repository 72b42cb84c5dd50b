# @package _global_
# SmolLM2-360M-Instruct teaches the 135M model, on its own replies to sums and differences. It needs no reward.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: arithmetic
  train_files: data/arithmetic/train.jsonl
  val_files: data/arithmetic/test.jsonl
  train_batch_size: 16
  val_max_samples: 100
  max_prompt_length: 64
  max_response_length: 24

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 1e-4
      lr_scheduler_type: linear
      min_lr_ratio: 0.1
  rollout:
    n: 2
    val_kwargs:
      temperature: 1.0  # Only sampled replies estimate the KL.
      n: 2

distillation:
  enabled: true
  teacher_models:
    teacher_model:
      model_path: HuggingFaceTB/SmolLM2-360M-Instruct
  distillation_loss:
    loss_mode: forward_kl_topk  # On batches this small, an estimate from the sampled token alone is too noisy.
    use_task_rewards: false

trainer:
  experiment_name: arithmetic_distill
  total_training_steps: 30
  test_freq: ${trainer.total_training_steps}
