"""What a run reports: metrics, dumps and trackers."""
