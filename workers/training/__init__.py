"""Training: micro-batching, losses, sharded models and their checkpoints."""
