# @package _global_
# GRPO with a vision-language model, on a question that only the picture can answer, for a CPU.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: shapes
  train_files: data/shapes/train.jsonl
  val_files: data/shapes/test.jsonl
  train_batch_size: 6
  max_prompt_length: 128
  max_response_length: 8
  mm_processor_kwargs:
    do_image_splitting: false  # One tile for a picture, in place of 17.

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
    enable_gradient_checkpointing: false
    freeze_vision_tower: true
  actor:
    optim:
      lr: 1e-5
  rollout:
    n: 8

algorithm:
  adv_estimator: grpo

reward:
  custom_reward_function:
    path: pkg://reward.shapes

trainer:
  experiment_name: shapes_grpo
  total_training_steps: 20
  test_freq: 20
  max_actor_ckpt_to_keep: 1
  validation_data_dir: ${trainer.default_local_dir}/validation
