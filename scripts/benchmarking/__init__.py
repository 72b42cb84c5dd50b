"""Benchmarks. `scripts/benchmark` is their command."""
