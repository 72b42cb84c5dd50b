"""A model's weights as they lie in its files."""
