"""The rows of supervised training: whole dialogues, prompts with responses, and the lines of a run's dumps."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from configs.schema import DataConfig
from rollout.content import images_in, text_of, with_images_changed
from rollout.messages import ROLES
from rollout.metadata import CUT_OFF
from rollout.prompts import Message, Row, Schemas
from rollout.trajectory import Trajectory
from trainer.data import limits, messages
from trainer.data.cells import decoded, is_blank, missing, value_at
from trainer.data.columns import spelt_as, to_row
from trainer.data.entries import Entry
from trainer.data.images import DUMPED_IMAGES
from trainer.data.limits import BadRow
from trainer.data.reading.files import Record

_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_OTHER_NAMES_OF_TOOLS = ("ipython", "function", "observation", "environment")  # Some chat templates ask for them.
_MARKS_OF_A_DUMP = {"format_version", "uid", "is_final", "output"}


class LeftOut(Exception):
    """The row is sound, but not to be trained on. Its text continues "rows that"."""


@dataclass(frozen=True)
class Recorded:
    """A dump's tokens, with the text that they spelt for the run's own tokenizer."""

    trajectory: Trajectory
    prompt: str
    response: str


@dataclass(frozen=True)
class Dialogue(Row):
    """Its `messages` are all of it, and its `question` is that of the prompt."""

    first_reply: int = 0  # The messages before it are the prompt.
    tools: Schemas | None = None  # None: those that the run's settings give its row.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    recorded: Recorded | None = None
    trajectory: Trajectory | None = None  # Once it has been tokenized.


def to_dialogue(record: Record, entry: Entry) -> Dialogue:
    """Raises `BadRow` or `LeftOut`."""
    config = entry.config
    keys = (config.messages_key, config.response_key, config.tools_key, config.enable_thinking_key, "score")
    names = spelt_as(keys, tuple(record.columns))
    record = dataclasses.replace(record, columns=dict(zip(names, record.columns.values(), strict=True)))
    is_dump = record.columns.keys() >= _MARKS_OF_A_DUMP
    _filter_by_score(record.columns, config.min_score, is_dump)
    if is_dump:
        return _of_dump(record, entry)
    if _has_response(record.columns, entry):
        row = to_row(record, _reading(entry))
        dialogue = _as_dialogue(row, [*row.messages, *_response(record, config.response_key)], len(row.messages))
    else:
        dialogue = _split(record, entry)
    thinks = _truth(record.columns, config.enable_thinking_key)
    template_kwargs = {} if thinks is None else {"enable_thinking": thinks}
    return dataclasses.replace(dialogue, tools=_tools(record, config.tools_key), template_kwargs=template_kwargs)


def _has_response(columns: Mapping[str, Any], entry: Entry) -> bool:
    """Data sets often hold both forms. Then a setting that only one of them reads decides, or else the messages win."""
    config = entry.config
    has_messages, has_response = (
        not is_blank(value_at(columns, key)) for key in (config.messages_key, config.response_key)
    )
    is_asked = entry.prompt is not None or config.response_key != DataConfig.response_key
    if is_asked and not has_response:
        raise missing(columns, config.response_key, "Add it, or name the responses' column in data.response_key.")
    if not (has_messages or has_response):
        fix = "Name the dialogues' column in data.messages_key, or set data.prompt_key and data.response_key."
        raise missing(columns, config.messages_key, fix)
    return is_asked or not has_messages


def _reading(entry: Entry, **changes: Any) -> Entry:
    """No ground truth is needed."""
    config = dataclasses.replace(entry.config, ground_truth_key=None, **changes)
    return dataclasses.replace(entry, config=config, ground_truth=None)


def _split(record: Record, entry: Entry) -> Dialogue:
    config = entry.config
    row = to_row(record, _reading(entry, prompt_key=config.messages_key, prompt_suffix=""))
    _check_roles(row.messages)
    roles = [message["role"] for message in row.messages]
    if "assistant" not in roles:
        raise BadRow(f"the column {config.messages_key!r} has no message of the assistant to learn. Add its reply.")
    first_reply = roles.index("assistant")
    prompt = row.messages[:first_reply]
    if not prompt:
        raise BadRow("the dialogue begins with the assistant. Put a system or user message before it.")
    own_texts = row.question[: first_reply - (len(row.messages) - _given_count(row))]
    row = dataclasses.replace(row, question=(*own_texts, *(picture.name for picture in images_in(prompt))))
    if config.prompt_suffix:
        messages.add_suffix(prompt, config.prompt_suffix)
    return _as_dialogue(row, [*prompt, *row.messages[first_reply:]], first_reply)


def _given_count(row: Row) -> int:
    """Of its messages, before a system prompt was added."""
    return len(row.question) - len(row.pictures)


def _as_dialogue(row: Row, whole: list[Message], first_reply: int) -> Dialogue:
    _check_roles(whole)
    replies = [message for message in whole[first_reply:] if message["role"] == "assistant"]
    if whole[first_reply]["role"] != "assistant":
        raise BadRow("the response must begin with a message of the assistant.")
    for reply in replies:
        _check_reply(reply)
    if not any(reply.get("weight", 1) for reply in replies):
        raise LeftOut("give every reply the weight 0")
    return Dialogue(**{**vars(row), "messages": whole, "is_plain_text": False}, first_reply=first_reply)


def _check_roles(whole: list[Message]) -> None:
    """A reply under another name would carry no loss."""
    for message in whole:
        if message["role"] not in (*ROLES, *_OTHER_NAMES_OF_TOOLS):
            raise BadRow(
                f"a message has the role {message['role']!r:.40}. Use one of {', '.join(ROLES)}; the assistant's "
                "messages are learnt."
            )


def _check_reply(reply: Message) -> None:
    if images_in([reply]):
        raise BadRow("a reply has an image, which no model can learn to write. Remove it.")
    if reply.get("weight", 1) not in (0, 1):
        raise BadRow(f"a reply's weight must be 0 or 1, but is {reply['weight']!r:.40}.")
    calls = reply.get("tool_calls", [])
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") if isinstance(call, dict) and isinstance(calls, list) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f'tool_calls must be a list of {{"function": {{"name": ...}}}}, but has {call!r:.80}.')
        if not isinstance(function["arguments"], dict):
            raise BadRow(f"the arguments of a call must be a JSON object, but are {function['arguments']!r:.80}.")


def _response(record: Record, key: str) -> list[Message]:
    given = _cell(record, key)
    if isinstance(given, dict):
        given = [given]
    elif isinstance(given, int | float) or messages.is_plain_text(given):
        given = [{"role": "assistant", "content": str(given)}]
    turns = messages.to_messages(given, what="response")
    if images_in(turns):
        raise BadRow(f"the column {key!r} has an image. Give the whole dialogue in data.messages_key instead.")
    return turns


def _cell(record: Record, key: str) -> Any:
    value = value_at(record.columns, key)
    return messages.without_filler_nulls(value, record.ids_of_json_values) if record.has_filler_nulls else value


def _tools(record: Record, key: str) -> Schemas | None:
    given = _cell(record, key)
    if is_blank(given):
        return None
    if isinstance(given, str):
        given = decoded(given, f"the column {key!r} is not valid JSON. Write it with json.dumps.")
    if not (isinstance(given, list) and all(isinstance(tool, dict) for tool in given)):
        raise BadRow(f"the column {key!r} must be a list of tools' schemas, but is {given!r:.80}.")
    limits.check_nesting(given)
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in given]


def _truth(columns: Mapping[str, Any], key: str) -> bool | None:
    value = value_at(columns, key)
    if is_blank(value):
        return None
    word = str(value).strip().lower().removesuffix(".0")
    if word not in _TRUTHS:
        raise BadRow(f"the column {key!r} must be true or false, but is {value!r:.40}.")
    return _TRUTHS[word]


def _filter_by_score(columns: Mapping[str, Any], least: float | None, is_dump: bool) -> None:
    if least is None:
        if is_dump:
            raise BadRow(
                "this is a dump, with the wrong responses too. Set data.min_score; -inf takes any score, or none."
            )
        return
    if least == -math.inf:
        return
    if "score" not in columns:
        raise missing(columns, "score", "data.min_score reads it.")
    if is_blank(columns["score"]):
        raise LeftOut("have no score")
    try:
        score = float(columns["score"])
    except (TypeError, ValueError, OverflowError):
        raise BadRow(f"the score must be a number, but is {columns['score']!r:.40}.") from None
    if not score >= least:
        raise LeftOut(f"score below data.min_score={least:g}")


def _of_dump(record: Record, entry: Entry) -> Dialogue:
    """Its prompt has been through the templates already."""
    line = record.columns
    if not {"prompt", "messages"} <= line.keys():
        raise BadRow(f"this dump has format {line['format_version']}, which lacks the messages. Generate it again.")
    if not line["is_final"]:
        raise LeftOut("are not their session's final output")
    if line.get("error") or line.get("reward_error") or not line["messages"]:
        raise LeftOut("are of a failed session")
    if line.get("stop_reason") in CUT_OFF or value_at(line, "session.cut_replies"):
        raise LeftOut("were cut off before their end")
    whole = with_images_changed([*line["prompt"], *line["messages"]], lambda part: f"{DUMPED_IMAGES}/{part['image']}")
    source = {"data_source": line["data_source"]} if "data_source" in line else {}
    as_row = dataclasses.replace(record, columns={"prompt": whole, **source})
    as_given = {"prompt_key": "prompt", "reward_fn_key": "data_source", "prompt_suffix": "", "system_prompt": None}
    row = to_row(as_row, dataclasses.replace(_reading(entry, **as_given), prompt=None))
    prompt = row.messages[: len(line["prompt"])]
    row = dataclasses.replace(row, question=(*map(text_of, prompt), *(each.name for each in images_in(prompt))))
    return dataclasses.replace(_as_dialogue(row, row.messages, len(prompt)), recorded=_recorded(line))


def _recorded(line: Mapping[str, Any]) -> Recorded | None:
    if not (line.get("prompt_ids") and line.get("response_ids")):
        return None
    trajectory = Trajectory(line["prompt_ids"], line["response_ids"], line["response_mask"])
    return Recorded(trajectory.compacted(), line["input"], line["output"])
