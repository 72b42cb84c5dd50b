# @package _global_
# The calculator task, with an agent that is written against the openai client. It needs `pip install openai`.
defaults:
  - /recipes/calculator_grpo
  - _self_

actor_rollout_ref:
  rollout:
    agent:
      agent_loop_config_path: pkg://configs/recipes/agents/openai_calculator.yaml
      default_agent_loop: openai_calculator
    multi_turn:
      enable: false
      function_tool_path: []
      max_assistant_turns: null

trainer:
  experiment_name: calculator_openai
