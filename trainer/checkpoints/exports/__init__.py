"""A role as a Hugging Face folder."""
