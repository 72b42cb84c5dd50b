# @package _global_
# PPO teaches a small model to start a sentence with the word that it is given, on a CPU. `scripts/quickstart` runs it.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: sentences
  train_files: data/sentences/train.jsonl
  val_files: data/sentences/test.jsonl
  train_batch_size: 8
  max_prompt_length: 48
  max_response_length: 24

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 4e-6
  rollout:
    n: 4
    temperature: 0.8

critic:
  ppo_mini_batch_size: 2
  model:
    enable_gradient_checkpointing: false
  optim:
    lr: 5e-5

reward:
  custom_reward_function:
    path: pkg://reward.sentences

trainer:
  experiment_name: sentences_ppo
  total_training_steps: 16
  test_freq: 8
  max_actor_ckpt_to_keep: 1
  max_critic_ckpt_to_keep: 1
  validation_data_dir: ${trainer.default_local_dir}/validation
