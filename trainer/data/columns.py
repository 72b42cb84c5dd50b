"""Turns the columns of one record into a checked row."""

import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from configs.schema import DataConfig
from rollout.content import images_in, text_of
from rollout.prompts import Message, Row
from trainer.data import limits, messages
from trainer.data.cells import ABSENT, decoded, is_blank, is_nan, missing, value_at
from trainer.data.entries import Entry
from trainer.data.images import with_pictures
from trainer.data.limits import BadRow
from trainer.data.reading.files import Record
from workers.media.reading import PictureReader

logger = logging.getLogger("lockstep")

_MEDIA_COLUMNS = ("videos", "audios")
_OBJECT_COLUMNS = ("reward_model", "extra_info")
_VERLS_TRUTH = "reward_model.ground_truth"  # The default of data.ground_truth_key.
_SOURCE_FIX = "Add it, name another column in data.reward_fn_key, or set data.default_data_source."
_TRUTH_FIX = "Add it, or set data.ground_truth_key to the answers' column, or to null if none."


def to_row(record: Record, entry: Entry) -> Row:
    """Raises `BadRow`."""
    config = entry.config
    limits.check_size(limits.size_of(record.columns))
    keys = (config.prompt_key, config.reward_fn_key, config.ground_truth_key, config.image_key)
    names = spelt_as(keys, tuple(record.columns))
    columns = _with_objects(dict(zip(names, record.columns.values(), strict=True)))
    for name in _MEDIA_COLUMNS:
        if name in columns and _has_media(columns[name]):
            raise BadRow(f"the column {name!r} is not empty, {messages.NO_VIDEO_OR_AUDIO}")
    prompt, question = _prompt(record, columns, entry)
    pictures = images_in(prompt)
    is_as_given = not entry.prompt and not config.system_prompt and not pictures
    is_plain_text = is_as_given and messages.is_plain_text(value_at(columns, config.prompt_key))
    data_source = _data_source(columns, entry)
    truth = truth_problem = None
    if entry.ground_truth:
        truth = entry.ground_truth.fill(columns, record.labels).text
    elif config.ground_truth_key == _VERLS_TRUTH and is_blank(columns.get("reward_model")):
        # Many rewards take the columns by name. The message is interned, as all rows of a file tend to share it.
        truth_problem = sys.intern(str(missing(columns, _VERLS_TRUTH, _TRUTH_FIX)))
    else:
        truth = _ground_truth(columns, config.ground_truth_key)
    if config.prompt_key == "prompt" and not entry.prompt:
        del columns["prompt"]
    elif pictures and not entry.prompt and isinstance(columns.get(config.prompt_key), list):
        columns[config.prompt_key] = prompt  # Its parts may hold whole files.
    return Row(
        origin=record.origin,
        messages=prompt,
        data_source=data_source,
        ground_truth=truth,
        extra_info=_extra_info(columns),
        agent_name=_agent_name(columns),
        columns=columns,
        file=record.file,
        is_plain_text=is_plain_text,
        scorer=entry.file.scorer,
        ground_truth_problem=truth_problem,
        question=question,
    )


def problem_of_entry(rows: Sequence[Row], entry: Entry) -> str | None:
    """What only all of an entry's rows together show."""
    for template in filter(None, [entry.prompt, entry.ground_truth]):
        for field in template.optional_fields:
            if not any(field.is_in(row.columns) for row in rows):
                return f"{template.key} reads {field}, but no row of {entry.file} has that column."
    config = entry.config
    if entry.file.data_source or config.default_data_source or config.reward_fn_key != DataConfig.reward_fn_key:
        return None
    unnamed = [row for row in rows if config.reward_fn_key not in row.columns]
    if 0 < len(unnamed) < len(rows):
        return f"{unnamed[0].origin}: {missing(unnamed[0].columns, config.reward_fn_key, _SOURCE_FIX)}"
    return None


def warn_of_empty_fields(rows: Sequence[Row], entry: Entry) -> None:
    """Some data sets mean them, as Alpaca does its `input`. In others the question is lost."""
    for place, field in enumerate(entry.prompt.fields_by_name if entry.prompt else ()):
        empty = [row for row in rows if not row.question[place].strip()]
        if empty and not field.is_optional:
            logger.warning(
                f"{field} is empty in {len(empty):,} of {len(rows):,} prompts, first {empty[0].origin}. "
                f"If that is meant, write {field.as_optional()}."
            )


def warn_of_answered_prompts(rows: Sequence[Row]) -> None:
    """The messages of a data set for supervised training end with the answer."""
    last_messages = ((row, row.messages[-1]) for row in rows)
    answered = [row for row, last in last_messages if last["role"] == "assistant" and not last.get("tool_calls")]
    if answered:
        logger.warning(
            f"{len(answered):,} of {len(rows):,} prompts end with an assistant's message, first {answered[0].origin}. "
            "The model reads it, and then begins a new reply. If it is the answer, take only the question, as in "
            "data.prompt_template='{messages[0].content}'."
        )


def _prompt(record: Record, columns: dict[str, Any], entry: Entry) -> tuple[list[Message], tuple[str, ...]]:
    """Its messages, and the row's own text and pictures in them."""
    config = entry.config
    if entry.prompt:
        filled = entry.prompt.fill(columns, record.labels)
        prompt = messages.to_messages([{"role": "user", "content": filled.text}])
    else:
        given = value_at(columns, config.prompt_key)
        if is_blank(given):
            raise missing(columns, config.prompt_key, "Add it, or set data.prompt_key or data.prompt_template.")
        if record.has_filler_nulls:
            given = messages.without_filler_nulls(given, record.ids_of_json_values)
        prompt = messages.to_messages(given)
    reader = PictureReader(config.max_image_pixels, record.folder, config.fetch_image_urls, entry.spool)
    prompt = with_pictures(prompt, columns, config.image_key, reader)
    question = filled.values if entry.prompt else tuple(map(text_of, prompt))
    question += tuple(picture.name for picture in images_in(prompt))
    if config.prompt_suffix:
        messages.add_suffix(prompt, config.prompt_suffix)
    if config.system_prompt:
        messages.add_system_prompt(prompt, config.system_prompt)
    return prompt, question


@functools.lru_cache(maxsize=256)
def spelt_as(keys: tuple[str | None, ...], names: tuple[str, ...]) -> list[str]:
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
            columns[name] = decoded(text, f"{name} is not valid JSON. Write it with json.dumps.")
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
        fields = {} if is_blank(section.get(parent)) else section[parent]
        if not isinstance(fields, dict):
            raise BadRow(clash)
        section[parent] = dict(fields)  # The record's own object stays as it is.
        section = section[parent]
    if field in section:
        raise BadRow(clash)
    section[field] = columns.pop(name)


def _data_source(columns: Mapping[str, Any], entry: Entry) -> str:
    config = entry.config
    for source in (entry.file.data_source, value_at(columns, config.reward_fn_key), config.default_data_source):
        if not is_blank(source):
            return str(source).strip()
    if config.reward_fn_key == DataConfig.reward_fn_key and config.reward_fn_key not in columns:
        return entry.name
    raise missing(columns, config.reward_fn_key, _SOURCE_FIX)


def _extra_info(columns: Mapping[str, Any]) -> dict[str, Any]:
    extra_info = columns.get("extra_info")
    if is_blank(extra_info) or not extra_info:
        return {}
    if not isinstance(extra_info, dict):
        raise BadRow(f"extra_info must be an object, but is {extra_info!r:.80}.")
    return extra_info


def _agent_name(columns: Mapping[str, Any]) -> str | None:
    agent_name = columns.get("agent_name")
    if is_blank(agent_name):
        return None
    if not isinstance(agent_name, str):
        raise BadRow(f"agent_name must be text, but is {agent_name!r:.80}.")
    return agent_name


def _ground_truth(columns: Mapping[str, Any], key: str | None) -> Any:
    """A field of an object may be null. An empty cell in a column of answers is a gap, or a line of totals."""
    if key is None:
        return None
    truth = value_at(columns, key, ABSENT)
    outer, _, inner = key.partition(".")
    may_be_blank = bool(inner)
    if truth is not ABSENT and (may_be_blank or not is_blank(truth)):
        return None if is_nan(truth) else truth
    if inner and not is_blank(columns.get(outer)):
        raise BadRow(f'{outer} must be {{"{inner}": ...}}; the value may be null.')
    raise missing(columns, key, _TRUTH_FIX)


def _has_media(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    is_array = getattr(value, "ndim", 0) > 0
    if is_array or isinstance(value, list | tuple):
        return len(value) > 0
    return not is_blank(value)
