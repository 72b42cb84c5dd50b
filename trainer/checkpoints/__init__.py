"""A run's folder: its checkpoints, which one to resume, which to keep, and who may write there."""
