# @package _global_
# Supervised training shows a small model how to write a call, on a CPU. `calculator_grpo` starts from it.
defaults:
  - /ppo_trainer
  - _self_

data:
  prepare: calculator_dialogues
  train_files: data/calculator_dialogues/train.jsonl
  val_files: data/calculator_dialogues/test.jsonl
  train_batch_size: 8
  shuffle: false  # Each batch then has the same share of calls.

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    optim:
      lr: 2e-4
      lr_scheduler_type: linear
      min_lr_ratio: 0.1
  rollout:
    multi_turn:
      enable: true
      function_tool_path: pkg://rollout.tools.calculator

trainer:
  supervised: true
  experiment_name: calculator_sft
  total_epochs: 1
