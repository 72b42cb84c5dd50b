"""What the page shows of one line of a dump."""

import itertools
import json
import zlib
from collections.abc import Collection
from typing import Any

from rollout.content import described
from rollout.trajectory import parse_output_key
from trainer.tracking.dumps import FIELDS

Line = dict[str, Any]
Part = tuple[str, str]  # A text, and its kind.
SAMPLED = ""
INSERTED = "inserted"  # The model did not write it.
IMAGE_FIELDS = ("prompt_images", "response_images")
_TEXTS = ("uid", "gts", "data_source", "stop_reason", "error", "reward_error")
_TRACED = ("row", "advantage", "prompt_tokens", "response_tokens", "sampled_tokens", "reward_applies")
_FIELDS_OF_FORMAT_1 = {
    *_TEXTS,
    *("input", "output", "score", "reward", "reward_truncated", "step", "is_final", "format_version"),
}


def shown_line(line: Line, number: int) -> Line:
    """As groups.js reads it, but at full length."""
    session, index = parse_output_key(str(line.get("uid", number)))
    # In format 1, a name that came later is a reward extra's.
    fields = FIELDS if line.get("format_version", 1) > 1 else _FIELDS_OF_FORMAT_1
    own = {name: value for name, value in line.items() if name in fields}
    images = {name: [cut(str(each), 100) for each in own.get(name) or ()] for name in IMAGE_FIELDS}
    return {
        **images,
        **{name: None if own.get(name) is None else cut(str(own[name]), 1000) for name in _TEXTS},
        **{name: own.get(name) for name in _TRACED},
        "score": None if line.get("score") is None else float(line["score"]),
        "group": session.uid,
        "session": max(session.session_id, 0),
        "index": index,
        "input": line["input"],
        "prompt": zlib.crc32("".join([line["input"], *images["prompt_images"]]).encode(errors="replace")),
        "parts": _parts(line["output"], line.get("inserted_spans") or []),
        "messages": _dialogue(own.get("messages") or []) if own.get("is_final") else [],
        "extras": _extras(line, fields),
    }


def cut(text: str, limit: int) -> str:
    spare = len(text) - limit
    if spare <= 0:
        return text
    return f"{text[: limit // 2]}\n[… {spare:,} characters left out …]\n{text[-limit // 2 :]}"


def _parts(output: str, inserted_spans: list[list[int]]) -> list[Part]:
    edges = [0, *itertools.chain.from_iterable(inserted_spans), len(output)]
    pieces = [output[start:end] for start, end in itertools.pairwise(edges)]
    return [(piece, INSERTED if place % 2 else SAMPLED) for place, piece in enumerate(pieces) if piece]


def _dialogue(messages: list[dict[str, Any]]) -> list[Part]:
    """Each message's text, with who sent it. One plain reply would only repeat the output."""
    if len(messages) == 1 and not messages[0].get("tool_calls"):
        return []
    parts = []
    for message in messages:
        sender = " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
        texts = [as_text(described(message.get("content")) or ""), *_calls(message.get("tool_calls"))]
        parts.append(("\n".join(filter(None, texts)), cut(sender, 100)))
    return parts


def _calls(calls: Any) -> list[str]:
    """An agent can put anything there."""
    texts = []
    for call in calls if isinstance(calls, list) else []:
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                texts.append(f"→ {name}({as_text(arguments)})")
            case _:
                texts.append(f"→ {as_text(call)}")
    return texts


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _extras(line: Line, fields: Collection[str]) -> dict[str, str | float]:
    extras: dict[str, str | float] = {}
    for name, value in line.items():
        if name in fields:
            continue
        if isinstance(value, str):
            extras[name] = cut(value, 200)
        elif isinstance(value, int | float):
            extras[name] = value
    return extras
