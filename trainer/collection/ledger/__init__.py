"""What a run remembers of each training prompt."""
