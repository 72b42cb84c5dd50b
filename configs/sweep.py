"""Hydra's sweeps: an override with several values stands for one run with each."""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from configs.credentials import holds_credential
from configs.errors import LockstepError
from configs.quoting import quoted_where_needed

_MAX_RUNS = 1000
_LONGEST_NAME = 100


class SweptRun(NamedTuple):
    name: str  # It tells the run from the others, and suits a folder.
    overrides: list[str]


class _Choice(NamedTuple):
    override: str
    key: str = ""  # Empty if the override has one value.
    label: str = ""


def runs_of(overrides: Sequence[str]) -> list[SweptRun]:
    """Every combination. The last override varies fastest."""
    choices = [_choices(text) for text in overrides]
    swept_keys = [own[0].key for own in choices if own[0].key]
    if not swept_keys:
        raise LockstepError("--multirun needs an override with several values, such as trainer.seed=1,2,3.")
    combinations = list(itertools.islice(itertools.product(*choices), _MAX_RUNS + 1))
    if len(combinations) > _MAX_RUNS:
        raise LockstepError(f"--multirun takes at most {_MAX_RUNS} runs. Give {', '.join(swept_keys)} fewer values.")
    runs = []
    for combination in combinations:
        labels = [f"{_shortest(each.key, swept_keys)}={each.label}" for each in combination if each.key]
        runs.append(SweptRun(_folder_name(",".join(labels)), [each.override for each in combination]))
    [(commonest, count)] = Counter(run.name for run in runs).most_common(1)
    if count > 1:
        raise LockstepError(f"--multirun would run {commonest} {count} times. Give each value once.")
    return runs


def _choices(text: str) -> list[_Choice]:
    try:
        override = OverridesParser.create().parse_override(quoted_where_needed(text))
    except (HydraException, ValueError, RecursionError):
        return [_Choice(text)]  # Composing the config says what is wrong with it.
    key = override.key_or_group
    if not override.is_sweep_override():
        return [_Choice(text)]
    if not override.is_discrete_sweep():
        raise LockstepError(f"--multirun: {key} must list its values, as in 1,2,3 or range(1,4).")
    choices = []
    for number, value in enumerate(itertools.islice(override.sweep_string_iterator(), _MAX_RUNS + 1), 1):
        label = str(number) if holds_credential(key.rpartition(".")[2], value) else value.strip("'\"")
        choices.append(_Choice(f"{override.get_key_element()}={value}", key, label))
    if not choices:
        raise LockstepError(f"--multirun: {key} has no value.")
    return choices


def _shortest(key: str, keys: Sequence[str]) -> str:
    """The shortest ending of a dotted key that no other has."""
    parts = key.split(".")
    for length in range(1, len(parts)):
        ending = parts[-length:]
        if not any(other != key and other.split(".")[-length:] == ending for other in keys):
            return ".".join(ending)
    return key


def _folder_name(text: str) -> str:
    """What had to be changed or cut is made up for by a checksum."""
    name = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII)[:_LONGEST_NAME]
    return name if name == text else f"{name}-{zlib.crc32(text.encode(errors='replace')):08x}"
