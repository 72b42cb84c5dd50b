"""Keeps a run from writing over what is another's."""
