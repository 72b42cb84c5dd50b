# @package _global_
# GRPO teaches a small model to call a calculator, on a CPU.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: calculator
  train_files: data/calculator/train.jsonl
  val_files: data/calculator/test.jsonl
  train_batch_size: 4
  max_prompt_length: 48
  max_response_length: 80

actor_rollout_ref:
  model:
    path: checkpoints/lockstep/calculator_sft
    prepare: recipes/calculator_sft
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 5e-6
  rollout:
    n: 6
    multi_turn:
      enable: true
      function_tool_path: pkg://rollout.tools.calculator
      max_assistant_turns: 2

algorithm:
  adv_estimator: grpo

reward:
  custom_reward_function:
    path: pkg://reward.arithmetic

trainer:
  experiment_name: calculator_grpo
  total_training_steps: 6
  test_freq: ${trainer.total_training_steps}
  rollout_data_dir: ${trainer.default_local_dir}/rollouts
  validation_data_dir: ${trainer.default_local_dir}/validation
