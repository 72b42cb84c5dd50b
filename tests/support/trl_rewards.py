"""The rewards of `trl.rewards`: as settings, and as TRL's own trainer computes them."""

import math
from types import SimpleNamespace

REWARDS = {  # The weight, and a factory's arguments.
    "accuracy_reward": (1.0, None),
    "reasoning_accuracy_reward": (0.7, None),
    "think_format_reward": (0.2, None),
    "get_cosine_scaled_reward": (0.5, {"max_len": 40}),
    "get_repetition_penalty_reward": (2.0, {"ngram_size": 1, "max_penalty": -0.5}),
    "get_soft_overlong_punishment": (0.3, {"max_completion_len": 30, "soft_punish_cache": 25}),
}


def components(names):
    settings = {}
    for name in names:
        weight, arguments = REWARDS[name]
        own = {"type": "function", "weight": weight, "function.path": "pkg://trl.rewards", "function.name": name}
        own |= {f"function.reward_kwargs.{key}": value for key, value in (arguments or {}).items()}
        settings |= {f"reward.components.{name}.{key}": value for key, value in own.items()}
    return settings


def function(name):
    import trl.rewards

    _, arguments = REWARDS[name]
    return getattr(trl.rewards, name)(**arguments) if arguments else getattr(trl.rewards, name)


def trls_own(functions, rows, completions, completion_ids):
    """For each completion, each function's score or None, from `GRPOTrainer`'s own method."""
    from accelerate import PartialState
    from trl import GRPOTrainer

    PartialState(cpu=True)  # Its logger asks for one.
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", is_main_process=True),
        args=SimpleNamespace(report_to=[]),
        state=SimpleNamespace(global_step=0),
        environments=None,
        reward_funcs=functions,
        reward_processing_classes=[None] * len(functions),
        reward_func_names=["f"] * len(functions),
        _log_completion_extra=lambda *_: None,
        _log_metric=lambda *_: None,
    )
    try:
        scores = GRPOTrainer._calculate_rewards(
            trainer, rows, [row["prompt"] for row in rows], completions, completion_ids
        )
    finally:
        PartialState._reset_state()
    return [[None if math.isnan(score) else score for score in each] for each in scores.tolist()]


def weighted(names, scores):
    terms = [REWARDS[name][0] * score for name, score in zip(names, scores, strict=True) if score is not None]
    return sum(terms) if terms else None
