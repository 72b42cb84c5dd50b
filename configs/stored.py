"""Takes the settings that a run has stored as the ground of another config."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from configs.credentials import MASK
from configs.errors import Findings
from configs.keys import is_free_form, is_known
from configs.leaves import Leaves, leaves_of
from configs.schema import DERIVED_DEFAULTS, Config


def chosen_leaves(stored: Leaves) -> Leaves:
    """Those that somebody had set. A key that has the value of the one that it follows goes on following it."""
    defaults = _leaves_of(Config())
    for key, reference in DERIVED_DEFAULTS.items():
        defaults[key] = stored.get(reference.removeprefix("${").removesuffix("}"))
    chosen = {}
    for key, value in stored.items():
        if is_known(key) and (key not in defaults or value != defaults[key]):
            chosen[key] = value
    return chosen


def without(leaves: Leaves, sections: Sequence[str]) -> Leaves:
    return {key: value for key, value in leaves.items() if not is_within(key, sections)}


def is_within(key: str, sections: Sequence[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def cleared_by(overrides: Sequence[str]) -> list[str]:
    """The keys and sections that `~key` or `key=null` names."""
    cleared = []
    for override in overrides:
        key, _, value = override.partition("=")
        if key.startswith("~") or value == "null":
            cleared.append(key.lstrip("+~"))
    return cleared


def as_literal(value: Any) -> Any:
    """Stored text has been resolved, so a `${` in it is no reference."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, list):
        return [as_literal(item) for item in value]
    if isinstance(value, dict):
        return {name: as_literal(item) for name, item in value.items()}
    return value


def refuse_masked(stored: Leaves, config: Config, overrides: Sequence[str]) -> None:
    """A stored credential is only a mask, which must not be sent anywhere in its place."""
    given = [override.partition("=")[0].lstrip("+") for override in overrides]
    now = _leaves_of(config)
    findings = Findings()
    for key, value in without(stored, given).items():
        text = json.dumps(value)
        if MASK in text and (is_free_form(key) or "://" in text) and now.get(key) == value:
            findings.add(f"{key} was stored without its credential. Give that key again, or remove it with '~{key}'.")
    findings.raise_any()


def _leaves_of(config: Config) -> Leaves:
    """With lists for tuples, as they are stored."""
    return leaves_of(json.loads(json.dumps(dataclasses.asdict(config), default=repr)))
