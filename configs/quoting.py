"""Lets paths and prompts be typed as they are, where Hydra's or OmegaConf's grammar would read them as syntax."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from configs.keys import KEYS
from configs.leaves import Leaves
from configs.schema.data import DataFile
from configs.schema.setting import keys_of

_PROSE = ("prompt_template", "system_prompt", "prompt_suffix", "ground_truth_template")
_FILE_LISTS = ("data.train_files", "data.val_files")
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""

_UNQUOTED_RANGES = re.compile(r"([\w.+]+\.rollout_(?:rs|[ir]s_threshold))=((?!null$)[\w.,+-]+)")
_UNQUOTED_PATHS = re.compile(r"""([\w.+]+(?:files|path|dir))=(?:\[([^][{}'"\\]+)\]|([^][{}'"\\,]+))""")
_NEEDS_QUOTES = re.compile(r"[~()&=#]|[^ -~]")

_PROSE_KEY = re.compile(rf"\+*data\.(?:\w+_files\.(?:\d+\.)?)?({'|'.join(_PROSE)})")
_MEANT_FOR_HYDRA = re.compile(rf"null|(?:{_QUOTED}|null)(?:,(?:{_QUOTED}|null))*", re.DOTALL)
_SLICE = r"\[-?[\d%]*:-?[\d%]*\]"  # Of a split, as in train[:10%].
_HAS_ENTRY_OR_SLICE = re.compile(rf"(?<!\$)\{{|{_SLICE}")
_ENTRY_KEYS = "|".join(key.name for key in keys_of(DataFile()))
_ENTRY_TOKEN = re.compile(
    rf"""{_QUOTED}|(\s*(?:(?:{_ENTRY_KEYS})\s*:\s*)?)((?:\$\{{[^}}]*\}}|{_SLICE}|[^][{{}},'"])*)""", re.DOTALL
)

_SECTIONS = "|".join(path for path in KEYS if "." not in path)
_DOLLAR_OF_NO_REFERENCE = re.compile(rf"(?<!\\)\$\{{(?!(?:oc|{_SECTIONS})?\.)")


def quoted_where_needed(text: str) -> str:
    """Hydra's grammar has no `~`, parentheses or accents outside quotes, and shells leave `a.b=~/c` as it is."""
    key, has_value, value = text.partition("=")
    if has_value and _PROSE_KEY.fullmatch(key):
        return f"{key}={_quoted_prose(key, value)}"
    if key.lstrip("+") in _FILE_LISTS and _HAS_ENTRY_OR_SLICE.search(value):
        return f"{key}={_quoted_entries(value)}"
    if ranges := _UNQUOTED_RANGES.fullmatch(text):  # It would read 0.5_2 as the number 0.52.
        key, value = ranges.groups()
        return f"{key}='{value}'"
    paths = _UNQUOTED_PATHS.fullmatch(text)
    if not paths:
        return text
    key, listed, single = paths.groups()
    value = listed or single
    if not _NEEDS_QUOTES.search(value):
        return text
    quoted = ",".join(f"'{path.strip()}'" for path in value.split(","))
    return f"{key}=[{quoted}]" if listed else f"{key}={quoted}"


def _quoted_prose(key: str, value: str) -> str:
    """The shell has taken the user's quotes, so commas and braces are text unless there is a second pair."""
    value = _escaped(value)
    # A suffix that Hydra can read keeps that reading, without the spaces at its ends, as stored runs have it.
    if _MEANT_FOR_HYDRA.fullmatch(value) or (key.endswith("suffix") and _is_one_text(value)):
        return value
    return _in_quotes(value)


def _is_one_text(value: str) -> bool:
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except (HydraException, ValueError, RecursionError):
        return False
    return not override.is_sweep_override() and isinstance(override.value(), str)


def _quoted_entries(value: str) -> str:
    def quoted(token: re.Match[str]) -> str:
        name, unquoted = token.groups()
        if name is None:
            return _escaped(token[0])
        if _NEEDS_QUOTES.search(unquoted.strip()) or "[" in unquoted:
            return name + _in_quotes(unquoted.strip())
        return token[0]

    value = _ENTRY_TOKEN.sub(quoted, value).strip()
    return f"[{value}]" if value.startswith("{") else value


def _in_quotes(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def with_dollars_as_text(leaves: Leaves) -> Leaves:
    """In a prompt, `${equation}$` is LaTeX around a column. Only `${section.key}` and `${oc.*}` are references."""
    escaped = dict(leaves)
    for key, value in leaves.items():
        if _PROSE_KEY.fullmatch(key):
            escaped[key] = _escaped(value)
        elif key in _FILE_LISTS and isinstance(value, list):
            escaped[key] = [_escaped_entry(entry) for entry in value]
    return escaped


def _escaped_entry(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {name: _escaped(value) if name in _PROSE else value for name, value in entry.items()}


def _escaped(value: Any) -> Any:
    return _DOLLAR_OF_NO_REFERENCE.sub(r"\\${", value) if isinstance(value, str) else value
