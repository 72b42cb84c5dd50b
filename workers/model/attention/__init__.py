"""Attention over packed tokens: the function that `transformers` calls, and the kernels for a prefix tree."""
