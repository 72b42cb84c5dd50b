"""Makes rows and sessions of a dump again, so that another reward can score them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from reward.score import Score
from rollout.content import images_in, with_images_changed
from rollout.markers import with_texts_changed
from rollout.prompts import Message, Row
from rollout.trajectory import CallRecord, Session, SessionId, Trajectory
from trainer.collection.scored import ScoredSession
from trainer.tracking.dumps import FIELDS, FORMAT_VERSION, Line, read_sessions
from trainer.tracking.image_files import stored_picture

_UNKNOWN_ID = -1


@dataclass(frozen=True)
class RestoredDump:
    sessions: list[ScoredSession]  # Credentials stay masked, and tool calls took no time.
    step: int
    has_token_ids: bool  # If not, only the numbers of prompt, response and sampled tokens are right.


def restore(path: str | Path) -> RestoredDump:
    try:
        return _restore(read_sessions(path), path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LockstepError(f"{path} cannot be read as a dump. {summarize(error)}") from None


def _restore(by_session: dict[SessionId, list[Line]], path: str | Path) -> RestoredDump:
    lines = [line for own in by_session.values() for line in own]
    if not lines:
        raise LockstepError(f"{path} has no samples.")
    for line in lines:
        _check_version(line.get("format_version", 1), path)
    folder = Path(path).parent
    rows = {id_.uid: _row(own[-1], folder) for id_, own in by_session.items() if own[-1]["row_data"]}
    sessions = []
    for id_, own in by_session.items():
        if id_.uid not in rows or not own[-1]["is_final"]:
            raise LockstepError(f"{path} lacks a line that {own[-1]['uid']} depends on. Give the whole file.")
        sessions.append(ScoredSession(rows[id_.uid], _session(id_, own, rows[id_.uid], folder), _score(own[-1])))
    return RestoredDump(sessions, lines[0]["step"], all(map(_has_ids, lines)))


def _check_version(version: int, path: str | Path) -> None:
    if version > FORMAT_VERSION:
        raise LockstepError(f"{path} has format {version}; this Lockstep reads up to {FORMAT_VERSION}. Upgrade it.")
    if version < 2:
        raise LockstepError(f"{path} has format {version}, which lacks the rows and the messages. Generate it again.")


def _with_pictures(messages: list[Message], folder: Path) -> list[Message]:
    return with_images_changed(messages, lambda part: stored_picture(folder, part["image"]))


def _row(line: Line, folder: Path) -> Row:
    data = line["row_data"]
    messages = _with_pictures(data["messages"], folder)
    by_name = {picture.name: picture for picture in images_in(messages)}
    return Row(
        origin=line["row"],
        messages=messages,
        data_source=line["data_source"],
        ground_truth=line["gts"],
        extra_info=data["extra_info"],
        agent_name=data["agent_name"],
        columns=with_texts_changed(data["columns"], lambda text: by_name.get(text, text)),
        is_plain_text=data["is_text"],
        scorer=data["scorer"],
        question=tuple(data["question"]),
        ground_truth_problem=data["ground_truth_problem"],
    )


def _session(id_: SessionId, lines: list[Line], row: Row, folder: Path) -> Session:
    final = lines[-1]
    data = final["session"]
    prompt = _with_pictures(final["prompt"], folder)
    return Session(
        id=id_,
        trajectories=[_trajectory(*pair) for pair in zip(lines, data["turn_rewards"], strict=True)],
        metadata=final["metadata"],
        answer=final["output"],
        last_reply=final["last_reply"],
        score=data["agent_score"],
        error=final["error"],
        discarded=data["discarded"],
        messages=final["messages"],
        prompt=None if prompt == row.messages else prompt,
        grade=data["grade"],
        tool_calls=[CallRecord(call["name"], call["failed"], 0.0) for call in data["tool_calls"]],
    )


def _trajectory(line: Line, turn_rewards: list[Any]) -> Trajectory:
    if _has_ids(line):
        prompt, response, mask = line["prompt_ids"], line["response_ids"], line["response_mask"]
    else:
        prompt = [_UNKNOWN_ID] * line["prompt_tokens"]
        response = [_UNKNOWN_ID] * line["response_tokens"]
        mask = [0] * (len(response) - line["sampled_tokens"]) + [1] * line["sampled_tokens"]
    return Trajectory(prompt, response, mask, turn_rewards=dict(turn_rewards), messages=line["messages"])


def _has_ids(line: Line) -> bool:
    return line.get("prompt_ids") is not None and line.get("response_ids") is not None


def _score(line: Line) -> Score:
    return Score(
        value=line["score"] or 0.0,
        extras={name: value for name, value in line.items() if name not in FIELDS},
        truncated=line["reward_truncated"],
        error=line["reward_error"],
        dropped=line["score"] is None,
        applies=line["reward_applies"],
    )
