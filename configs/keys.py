"""Which dotted keys exist, what their older spellings are, and what to say about one that does not."""

import difflib

from configs.schema import Config
from configs.schema.setting import walk

KEYS = {key.path: key for key in walk(Config())}

# Each older spelling, and the key that it stands for.
OLD_SPELLINGS = {
    **{
        f"custom_reward_function.{name}": f"reward.custom_reward_function.{name}"
        for name in ("path", "name", "reward_kwargs")
    },
    **{f"critic.model.fsdp_config.{name}": f"critic.fsdp.{name}" for name in ("param_offload", "optimizer_offload")},
    "actor_rollout_ref.actor.grad_clip": "actor_rollout_ref.actor.optim.clip_grad",
}


def is_known(path: str) -> bool:
    for old, new in OLD_SPELLINGS.items():
        if f"{path}.".startswith(f"{old}."):
            path = new + path.removeprefix(old)
    return path.removesuffix("._target_") in KEYS or any(
        key.is_free_form and path.startswith(f"{key.path}.") for key in KEYS.values()
    )


def describe_unknown(path: str) -> str:
    if "reward_model.inference." in f"{path}.":
        new = path.replace("reward_model.inference", "reward_model.rollout").removeprefix("reward.")
        return f"unknown key {path}. The section inference is now called rollout: use reward.{new}."
    name, candidates = path.rpartition(".")[2], list(KEYS)
    for key in KEYS.values():
        if key.entry_section and path.startswith(f"{key.path}."):
            entry = path.removeprefix(f"{key.path}.").partition(".")[0]
            candidates = [inner.path for inner in walk(key.entry_section, f"{key.path}.{entry}")]

    def likeness(known: str) -> float:
        # The last part counts on its own too, so that a right name in the wrong section is found.
        pairs = [(path, known), (name, known.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return f"unknown key {path}. Did you mean {max(candidates, key=likeness)}?"
