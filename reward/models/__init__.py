"""Reward models: their inputs, their replicas, and the ways to score with them."""
