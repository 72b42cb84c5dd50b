"""What tells one run's checkpoint from another's."""
