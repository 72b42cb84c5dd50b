"""What the page shows of `metrics.jsonl`: curves, charts, headlines and warnings."""
