# @package _global_
# Classic RLHF, for a CPU: PPO with a critic and KL in the reward teaches GPT-2 to continue reviews positively.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: sentiment
  train_files: data/sentiment/train.jsonl
  val_files: data/sentiment/test.jsonl
  train_batch_size: 32
  max_prompt_length: 24
  max_response_length: 20

actor_rollout_ref:
  model:
    path: distilbert/distilgpt2
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: 16
    optim:
      lr: 2e-5
  rollout:
    val_kwargs:
      temperature: 1.0

critic:
  model:
    enable_gradient_checkpointing: false
  optim:
    lr: 1e-4

algorithm:
  lam: 0.95
  use_kl_in_reward: true
  kl_ctrl:
    type: adaptive
    kl_coef: 0.3
    target_kl: 0.1
    horizon: 32

reward:
  reward_model:
    enable: true
    model_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE

trainer:
  experiment_name: sentiment_ppo
  total_training_steps: 30
  test_freq: 10
  validation_data_dir: ${trainer.default_local_dir}/validation
