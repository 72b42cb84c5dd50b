- name: openai_calculator
  _target_: rollout.agents.openai_example.calculator_agent
  max_turns: 2
