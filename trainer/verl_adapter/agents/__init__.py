"""verl's agent loops, run as agents."""
