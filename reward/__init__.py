"""From sessions to scores."""
