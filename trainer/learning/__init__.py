"""From scored sessions to updates: advantages, rollout correction and the learner."""
