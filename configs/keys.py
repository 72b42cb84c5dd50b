"""Which dotted keys exist, and what to say about one that does not."""

import difflib

from configs.schema import Config
from configs.schema.setting import walk

KEYS = {key.path: key for key in walk(Config())}

_FREE_FORM = tuple(f"{key.path}." for key in KEYS.values() if key.is_free_form)


def is_known(path: str) -> bool:
    return path.removesuffix("._target_") in KEYS or path == "_target_" or is_free_form(path)


def is_free_form(path: str) -> bool:
    """Whether it is below a key whose own keys are the user's to choose."""
    return path.startswith(_FREE_FORM)


def describe_unknown(path: str, written: str | None = None) -> str:
    """`written` is the older spelling that `path` came from."""
    if "reward_model.inference." in f"{path}.":
        new = path.replace("reward_model.inference", "reward_model.rollout").removeprefix("reward.")
        return f"unknown key {written or path}. The section inference is now called rollout: use reward.{new}."
    parent = path.rpartition(".")[0]
    if parent.endswith("_template") and parent in KEYS:
        return f"{parent} is text, but YAML reads {{...}} as a mapping. Put the template in single quotes."
    return f"unknown key {written or path}. Did you mean {_nearest_key(path)}?"


def _nearest_key(path: str) -> str:
    name = path.rpartition(".")[2]
    candidates = list(KEYS)
    for key in KEYS.values():
        section = key.entry_section or key.item_section
        if section and path.startswith(f"{key.path}."):
            entry = path.removeprefix(f"{key.path}.").partition(".")[0]
            candidates = [inner.path for inner in walk(section, f"{key.path}.{entry}")]

    def likeness(known: str) -> float:
        if known.endswith(f".{path}"):  # Only its first sections were left out.
            return 2 + len(path) / len(known)
        # The last part counts on its own too, so that a right name in the wrong section is found.
        pairs = [(path, known), (name, known.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max(candidates, key=likeness)
