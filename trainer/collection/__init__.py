"""From prompts to the batch of a step: scored sessions, in groups."""
