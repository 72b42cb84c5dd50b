"""The learning-rate schedule."""

import math

from configs.schema import OptimizerConfig


def learning_rate(config: OptimizerConfig, steps_done: int, total_steps: int) -> float:
    """`steps_done` counts the training steps in which this model updated, however many mini-batches each had."""
    warmup = config.lr_warmup_steps if config.lr_warmup_steps > 0 else int(config.lr_warmup_steps_ratio * total_steps)
    if steps_done < warmup:
        return config.lr_warmup_init + (config.lr - config.lr_warmup_init) * steps_done / warmup
    if config.lr_scheduler_type == "constant":
        return config.lr
    decay_steps = max((config.lr_decay_steps or total_steps) - warmup, 1)
    progress = min((steps_done - warmup) / decay_steps, 1)
    if config.lr_scheduler_type == "linear":
        wave = 1 - progress
    else:
        wave = (1 + math.cos(2 * math.pi * config.num_cycles * progress)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * wave)
