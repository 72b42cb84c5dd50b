"""Turns the columns of one record into a checked row."""

import ast
import functools
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from configs.schema import DataConfig
from rollout.long_integers import read_integer
from rollout.messages import for_template
from rollout.prompts import Message, Row
from trainer.data import limits
from trainer.data.files import Record
from trainer.data.limits import BadRow

_MEDIA_COLUMNS = ("images", "videos", "audios")
_OBJECT_COLUMNS = ("reward_model", "extra_info")
_ENCODED_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?:[^{}]{0,200},)?\s*["'](?:role|content|tool_calls|tool_call_id|from)["']\s*:"""
)
_ABSENT = object()
_TEXT_ONLY = "but inputs are text only. Remove the row, or describe it in text."


def to_row(record: Record, config: DataConfig) -> Row:
    """Raises `BadRow`."""
    limits.check_size(limits.size_of(record.columns))
    keys = (config.prompt_key, config.reward_fn_key, config.ground_truth_key)
    names = _spelt_as(keys, tuple(record.columns))
    columns = _with_objects(dict(zip(names, record.columns.values(), strict=True)))
    for name in _MEDIA_COLUMNS:
        if name in columns and _has_media(columns[name]):
            raise BadRow(f"the column {name!r} is not empty, {_TEXT_ONLY}")
    prompt = _value(columns, config.prompt_key)
    if _is_blank(prompt):
        raise _missing(columns, config.prompt_key, "Add it, or set data.prompt_key.")
    if record.has_filler_nulls:
        prompt = _without_filler_nulls(prompt, record.ids_of_json_values)
    return Row(
        origin=record.origin,
        messages=_messages(prompt, config.prompt_suffix),
        data_source=_data_source(columns, config),
        ground_truth=_ground_truth(columns, config.ground_truth_key),
        extra_info=_extra_info(columns),
        agent_name=_agent_name(columns),
        columns={name: value for name, value in columns.items() if not name == config.prompt_key == "prompt"},
        file=record.file,
        is_plain_text=isinstance(prompt, str) and not _ENCODED_MESSAGES.match(prompt),
    )


@functools.lru_cache(maxsize=256)
def _spelt_as(keys: tuple[str | None, ...], names: tuple[str, ...]) -> list[str]:
    """`Question` is the column `question`, unless another column could be."""
    known_names = (*_MEDIA_COLUMNS, *_OBJECT_COLUMNS, "agent_name", *keys)
    known = {name.casefold(): name for name in known_names if name}
    all_folded = [str(name).casefold() for name in names]
    spelt = []
    for name, folded in zip(names, all_folded, strict=True):
        is_known = folded in known and all_folded.count(folded) == 1
        spelt.append(known[folded] if is_known else str(name))
    return spelt


def _with_objects(given: Mapping[str, Any]) -> dict[str, Any]:
    """A table holds an object as encoded text, or spread over columns such as `extra_info.index`."""
    columns = dict(given)
    for name in _OBJECT_COLUMNS:
        text = columns.get(name)
        if isinstance(text, str) and text.lstrip().startswith("{"):
            columns[name] = _decoded(text, f"{name} is not valid JSON. Write it with json.dumps.")
    for name in given:
        if "." in name and name.partition(".")[0] in _OBJECT_COLUMNS:
            _move_inside(columns, name)
    return columns


def _move_inside(columns: dict[str, Any], name: str) -> None:
    *parents, field = name.split(".")
    if len(parents) >= limits.MAX_NESTING:
        raise BadRow(limits.TOO_DEEP)
    clash = f"the column {name!r} and another one give the same field. Remove one."
    section = columns
    for parent in parents:
        fields = {} if _is_blank(section.get(parent)) else section[parent]
        if not isinstance(fields, dict):
            raise BadRow(clash)
        section[parent] = dict(fields)  # The record's own object stays as it is.
        section = section[parent]
    if field in section:
        raise BadRow(clash)
    section[field] = columns.pop(name)


def _decoded(text: str, problem: str) -> Any:
    """JSON, or the Python literal that pandas writes to a CSV cell."""
    for parse in (_json_value, _python_literal):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        limits.check_nesting(value)
        return value
    raise BadRow(f"{problem} It is {text!r:.80}.")


def _json_value(text: str) -> Any:
    return json.loads(text, parse_int=read_integer)


def _python_literal(text: str) -> Any:
    """NumPy puts a line break between the items of an array, and no comma."""
    return ast.literal_eval(text.replace("}\n {", "}, {"))


def _value(columns: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """A dot in the key leads into an object, unless a column has that very name."""
    if key in columns:
        return columns[key]
    outer, _, inner = key.partition(".")
    if isinstance(columns.get(outer), dict):
        return _value(columns[outer], inner, default)
    return default


def _data_source(columns: Mapping[str, Any], config: DataConfig) -> str:
    source = _value(columns, config.reward_fn_key)
    if not _is_blank(source):
        return str(source).strip()
    if config.default_data_source:
        return config.default_data_source.strip()
    fix = "Add it, name another column in data.reward_fn_key, or set data.default_data_source."
    raise _missing(columns, config.reward_fn_key, fix)


def _extra_info(columns: Mapping[str, Any]) -> dict[str, Any]:
    extra_info = columns.get("extra_info")
    if _is_blank(extra_info) or not extra_info:
        return {}
    if not isinstance(extra_info, dict):
        raise BadRow(f"extra_info must be an object, but is {extra_info!r:.80}.")
    return extra_info


def _agent_name(columns: Mapping[str, Any]) -> str | None:
    agent_name = columns.get("agent_name")
    if _is_blank(agent_name):
        return None
    if not isinstance(agent_name, str):
        raise BadRow(f"agent_name must be text, but is {agent_name!r:.80}.")
    return agent_name


def _ground_truth(columns: Mapping[str, Any], key: str | None) -> Any:
    """A field of an object may be null. An empty cell in a column of answers is a gap, or a line of totals."""
    if key is None:
        return None
    truth = _value(columns, key, _ABSENT)
    outer, _, inner = key.partition(".")
    may_be_blank = bool(inner)
    if truth is not _ABSENT and (may_be_blank or not _is_blank(truth)):
        return None if _is_nan(truth) else truth
    if inner and not _is_blank(columns.get(outer)):
        raise BadRow(f'{outer} must be {{"{inner}": ...}}; the value may be null.')
    raise _missing(columns, key, "Add it, or set data.ground_truth_key to the answers' column, or to null if none.")


def _missing(columns: Mapping[str, Any], name: str, fix: str) -> BadRow:
    present = [each for each, value in columns.items() if not _is_blank(value)]
    state = "empty" if isinstance(columns.get(name), str) else "missing"
    return BadRow(f"the column {name!r} is {state}; the row has {present!r:.300}. {fix}")


def _is_nan(value: Any) -> bool:
    """pandas' mark for a missing value."""
    return isinstance(value, float) and math.isnan(value)


def _is_blank(value: Any) -> bool:
    return value is None or _is_nan(value) or (isinstance(value, str) and not value.strip())


def _has_media(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    is_array = getattr(value, "ndim", 0) > 0
    if is_array or isinstance(value, list | tuple):
        return len(value) > 0
    return not _is_blank(value)


def _messages(prompt: Any, suffix: str) -> list[Message]:
    if limits.size_of(prompt) > limits.MAX_PROMPT_CHARACTERS:
        raise BadRow(f"the prompt has more than {limits.MAX_PROMPT_CHARACTERS:,} characters. Shorten it or remove it.")
    if isinstance(prompt, str) and _ENCODED_MESSAGES.match(prompt):
        problem = "the prompt starts like a list of messages, but is not valid JSON. Mend it, or put it in a message."
        prompt = _decoded(prompt, problem)
    elif isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise BadRow(f'the prompt must be text or a list of {{"role": ..., "content": ...}}, but is {prompt!r:.120}.')
    messages = for_template([_with_text_content(message) for message in prompt])
    if any("tool_calls" in message for message in messages):
        limits.check_nesting(messages)  # Arguments that were text have been decoded.
    if suffix:
        _add_suffix(messages, suffix)
    return messages


def _add_suffix(messages: list[Message], suffix: str) -> None:
    user_places = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not user_places:
        raise BadRow("the prompt has no user message to end with data.prompt_suffix. Add one, or unset the key.")
    last = messages[user_places[-1]]
    messages[user_places[-1]] = {**last, "content": last["content"] + suffix}


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (content is None and bool(message.get("tool_calls")))


def _with_text_content(message: Message) -> Message:
    """A template for text would print a list of parts as Python does, or fail on it."""
    if isinstance(message.get("content"), list):
        message = {**message, "content": "".join(map(_text_of_part, message["content"]))}
    if not limits.is_unicode(message.get("content") or ""):
        raise BadRow(r"the prompt has half of a surrogate pair (\ud800 to \udfff), which is not text. Remove it.")
    return message


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or part.get("type", "text") != "text" or not isinstance(part.get("text"), str):
        raise BadRow(f"a message has the part {part!r:.80}, {_TEXT_ONLY}")
    return part["text"]


def _without_filler_nulls(value: Any, ids_of_json_values: Collection[int]) -> Any:
    """A null in a value that was stored as JSON is the author's, such as a call's argument."""
    if id(value) in ids_of_json_values:
        return value
    if isinstance(value, dict):
        present = {name: item for name, item in value.items() if item is not None}
        return {name: _without_filler_nulls(item, ids_of_json_values) for name, item in present.items()}
    if isinstance(value, list):
        return [_without_filler_nulls(item, ids_of_json_values) for item in value]
    return value
