"""Runs the code of the CUDA path as far as it goes without a GPU. See `scripts/rehearse_gpu`."""
