"""From prompts to sessions: trajectories, engines and the agent loop."""
