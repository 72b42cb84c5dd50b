"""The checks that train a small random model."""
