"""Splits a model over devices: by tensors, by pipeline stages, and by FSDP2."""
