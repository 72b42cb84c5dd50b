"""Samples as `<step>.jsonl`, one line per output."""

import bisect
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from configs.secrets import Masker, masker
from reward.score import Score
from rollout.content import images_in
from rollout.json_values import to_json_value
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory, output_key, parse_output_key
from trainer.collection.scored import ScoredSession
from trainer.durable import write_atomically
from trainer.tracking import image_files
from workers.media.picture import Picture
from workers.tokens.arrays import Floats

Line = dict[str, Any]

FORMAT_VERSION = 2
# A line's own names. Any other is a reward extra.
_IN_FORMAT_1 = (
    *("input", "output", "inserted_spans", "gts", "score", "reward", "reward_error", "reward_truncated", "step", "uid"),
    *("is_final", "data_source", "stop_reason", "error", "metadata", "format_version"),
    *("prompt_ids", "response_ids", "response_mask", "rollout_log_probs", "turn_rewards_at", "top_p_sets"),
)
_NEW_IN_FORMAT_2 = (
    *("row", "row_key", "reward_applies", "advantage", "prompt_tokens", "response_tokens", "sampled_tokens"),
    *("prompt", "messages", "last_reply", "session", "row_data", "token_advantages"),
    *("prompt_images", "response_images", "weight_versions"),
)
FIELDS = frozenset(_IN_FORMAT_1 + _NEW_IN_FORMAT_2)
SAMPLE_COLUMNS = ("step", "uid", "input", "output", "gts", "score")  # What trackers show of a line.
PICTURES = "pictures"  # In the lines that trackers get: those of prompt and response.
_MAX_FILLED_EXTRAS = 64  # Names may differ in every row. Only the commonest are null where a sample lacks them.
_DECODING_CONTEXT = 16  # A token's text depends on those just before it.


@dataclass(frozen=True)
class Dumper:
    tokenizer: Any
    with_token_ids: bool
    is_excerpt: bool = False  # It lacks the rows' data, and has only thumbnails of the images.
    advantages: Mapping[str, Floats] = field(default_factory=dict)  # As a `StepLog` has them.

    def write(self, folder: str | Path, step: int, sessions: Sequence[ScoredSession]) -> None:
        image_files.store(Path(folder).expanduser(), pictures_of(sessions), as_thumbnails=self.is_excerpt)
        lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in self.lines(step, sessions))
        write_atomically(Path(folder).expanduser() / f"{step}.jsonl", lines)

    def lines(self, step: int, sessions: Sequence[ScoredSession]) -> Iterator[Line]:
        mask = masker()
        gaps = null_extras(sessions)
        last_group = None
        for scored in sorted(sessions, key=lambda scored: scored.session.id):
            extras = _extra_fields(gaps | scored.score.extras, mask)
            opens_group = scored.session.id.uid != last_group
            last_group = scored.session.id.uid
            whole = _of_the_session(scored, opens_group and not self.is_excerpt, mask)
            for index in range(len(scored.session.trajectories)):
                line = self._line(step, scored, index, mask)
                yield line | (whole if line["is_final"] else dict.fromkeys(whole)) | extras

    def _line(self, step: int, scored: ScoredSession, index: int, mask: Masker) -> Line:
        session = scored.session
        trajectory = session.trajectories[index]
        prompt = self._text(trajectory.prompt_ids)
        response = self._text(trajectory.response_ids)
        output, spans = _masked_output(response, self._inserted_spans(trajectory), mask)
        is_final = index == len(session.trajectories) - 1
        metadata = trajectory.metadata
        if is_final:
            metadata = {**metadata, **(session.metadata or {})}
        key = output_key(session.id, index)
        advantages = self.advantages.get(key)
        prompt_length = len(trajectory.prompt_ids)
        line = {
            "input": mask.in_record(prompt),
            "output": output,
            "inserted_spans": spans,
            "prompt_images": [ref.picture.name for ref in trajectory.media if ref.start < prompt_length],
            "response_images": [ref.picture.name for ref in trajectory.media if ref.start >= prompt_length],
            "messages": _stored(session.messages if is_final else trajectory.messages, mask),
            "gts": _stored(scored.row.ground_truth, mask),
            **_score_fields(scored.score, mask),
            "advantage": _mean_advantage(advantages),
            "step": step,
            "uid": key,
            "row": mask.in_record(scored.row.origin),
            "row_key": scored.row.key,
            "prompt_tokens": prompt_length,
            "response_tokens": len(trajectory.response_ids),
            "sampled_tokens": sum(trajectory.loss_mask),
            "is_final": is_final,
            "data_source": scored.row.data_source,
            "stop_reason": mask.in_record(session.stop_reason),
            "error": session.error and mask.in_log(session.error),
            "metadata": mask.throughout(metadata, mask.in_record),
            "format_version": FORMAT_VERSION,
        }
        if self.with_token_ids:
            # The ids would spell what the text hides.
            line["prompt_ids"] = list(trajectory.prompt_ids) if line["input"] == prompt else None
            line["response_ids"] = list(trajectory.response_ids) if output == response else None
            line["response_mask"] = list(trajectory.loss_mask)
            line["rollout_log_probs"] = to_json_value(trajectory.rollout_log_probs)
            line["turn_rewards_at"] = sorted(trajectory.turn_rewards.items())
            line["top_p_sets"] = to_json_value(trajectory.top_p_sets)
            line["weight_versions"] = trajectory.weight_versions
            line["token_advantages"] = _token_advantages(advantages, trajectory)
        return line

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def _inserted_spans(self, trajectory: Trajectory) -> list[tuple[int, int]]:
        """The characters of the output that the model did not sample."""
        if all(trajectory.loss_mask):
            return []
        edges = [0, *np.flatnonzero(np.diff([1, *trajectory.loss_mask, 1])).tolist()]
        ids = trajectory.response_ids
        places = [0]
        for start, end in pairwise(edges):
            context = edges[max(bisect.bisect(edges, start - _DECODING_CONTEXT) - 1, 0)]
            places.append(places[-1] + len(self._text(ids[context:end])) - len(self._text(ids[context:start])))
        return list(zip(places[1::2], places[2::2], strict=True))


def pictures_of(sessions: Sequence[ScoredSession]) -> Iterator[Picture]:
    """All that their lines name."""
    for scored in sessions:
        yield from scored.row.pictures
        yield from images_in(scored.session.prompt or ())
        for trajectory in scored.session.trajectories:
            yield from (ref.picture for ref in trajectory.media)


def null_extras(sessions: Sequence[ScoredSession]) -> dict[str, None]:
    """For the lines whose scores lack them."""
    counts = Counter(key for scored in sessions for key in scored.score.extras)
    return dict.fromkeys(key for key, _ in counts.most_common(_MAX_FILLED_EXTRAS))


def _of_the_session(scored: ScoredSession, with_row_data: bool, mask: Masker) -> Line:
    """The fields that only a final line fills. `restoring.py` reads them back."""
    fields = {
        "prompt": scored.session.prompt or scored.row.messages,
        "last_reply": scored.session.last_reply,
        "session": _session_data(scored.session),
        "row_data": _row_data(scored.row) if with_row_data else None,
    }
    return {name: _stored(value, mask) for name, value in fields.items()}


def _stored(value: Any, mask: Masker) -> Any:
    return mask.throughout(to_json_value(value), mask.in_record)


def _session_data(session: Session) -> dict[str, Any]:
    """Without the seconds of tool calls, so that a repeated step gives the same file."""
    return {
        "agent_score": session.score,
        "discarded": session.discarded,
        "grade": session.grade,
        "cut_replies": session.cut_replies,
        "turn_rewards": [list(trajectory.turn_rewards.items()) for trajectory in session.trajectories],
        "tool_calls": [{"name": call.name, "failed": call.failed} for call in session.tool_calls],
    }


def _row_data(row: Row) -> dict[str, Any]:
    return {
        "messages": row.messages,
        "question": row.question,
        "extra_info": row.extra_info,
        "columns": row.columns,
        "agent_name": row.agent_name,
        "scorer": row.scorer,
        "is_text": row.is_plain_text,
        "ground_truth_problem": row.ground_truth_problem,
    }


def _mean_advantage(advantages: Floats | None) -> float | None:
    if advantages is None or np.isnan(advantages).all():
        return None
    return float(np.nanmean(advantages))


def _token_advantages(advantages: Floats | None, trajectory: Trajectory) -> list[float | None] | None:
    """Null for a token without loss."""
    if advantages is None:
        return None
    per_token = np.full(len(trajectory.response_ids), np.nan)
    per_token[np.flatnonzero(trajectory.loss_mask)] = advantages
    return [None if math.isnan(value) else value for value in per_token.tolist()]


def _score_fields(score: Score, mask: Masker) -> Line:
    value = None if score.dropped or score.is_blank else score.value
    return {
        "score": value,
        "reward": value,
        "reward_error": score.error and mask.in_log(score.error),
        "reward_truncated": score.truncated,
        "reward_applies": score.applies,
    }


def _extra_fields(extras: dict[str, Any], mask: Masker) -> Line:
    """An extra that has the name of one of a line's own fields gets a prefix."""
    masked = mask.throughout(extras, mask.in_record)
    masked.pop("score", None)  # It is the score itself.
    return {f"extra_{key}" if key in FIELDS else key: masked[key] for key in sorted(masked)}


def rescored(line: Line, score: Score) -> Line:
    """With another score and its extras, and so without advantages. It stays in its own format."""
    mask = masker()
    own = FIELDS if line.get("format_version", 1) > 1 else _IN_FORMAT_1
    changed = _score_fields(score, mask) | {"advantage": None, "token_advantages": None}
    kept = {name: changed.get(name, value) for name, value in line.items() if name in own}
    return kept | _extra_fields(score.extras, mask)


def _masked_output(text: str, spans: list[tuple[int, int]], mask: Masker) -> tuple[str, list[tuple[int, int]]]:
    """With the spans where they are after masking."""
    masked = mask.in_record(text)
    if masked == text:
        return text, spans
    edges = [0, *chain.from_iterable(spans)]
    lengths = [len(mask.in_record(text[start:end])) for start, end in pairwise(edges)]
    places = [min(place, len(masked)) for place in accumulate(lengths)]
    return masked, list(zip(places[::2], places[1::2], strict=True))


def read_sessions(path: str | Path) -> dict[SessionId, list[Line]]:
    """A dump's lines by session, each session's in the order of its outputs."""
    with Path(path).open(encoding="utf-8") as file:
        lines = [json.loads(line) for line in file]
    sessions: dict[SessionId, list[Line]] = {}
    for line in sorted(lines, key=lambda line: parse_output_key(line["uid"])):
        session_id, _ = parse_output_key(line["uid"])
        sessions.setdefault(session_id, []).append(line)
    return sessions
