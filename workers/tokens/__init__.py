"""Sequences of tokens as plain arrays: batches, their columns and their prefix trees."""
