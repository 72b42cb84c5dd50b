"""Samples as `<step>.jsonl`, one line per output."""

import bisect
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from configs.secrets import Masker, masker
from rollout.json_values import to_json_value
from rollout.trajectory import SessionId, Trajectory, output_key, parse_output_key
from trainer.collection.scored import ScoredSession
from trainer.durable import write_atomically

FORMAT_VERSION = 1
SAMPLE_COLUMNS = ("step", "uid", "input", "output", "gts", "score")  # What trackers show of a line.
_MAX_FILLED_EXTRAS = 64  # Names may differ in every row. Only the commonest are null where a sample lacks them.
_DECODING_CONTEXT = 16  # A token's text depends on those just before it.


@dataclass(frozen=True)
class Dumper:
    tokenizer: Any
    with_token_ids: bool

    def write(self, folder: str | Path, step: int, sessions: Sequence[ScoredSession]) -> None:
        lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in self.lines(step, sessions))
        write_atomically(Path(folder).expanduser() / f"{step}.jsonl", lines)

    def lines(self, step: int, sessions: Sequence[ScoredSession]) -> Iterator[dict[str, Any]]:
        mask = masker()
        counts = Counter(key for scored in sessions for key in scored.score.extras)
        gaps = dict.fromkeys(key for key, _ in counts.most_common(_MAX_FILLED_EXTRAS))
        for scored in sorted(sessions, key=lambda scored: scored.session.id):
            extras = mask.throughout(gaps | scored.score.extras, mask.in_record)
            extras.pop("score", None)  # It is the score itself.
            for index in range(len(scored.session.trajectories)):
                yield _with_extras(self._line(step, scored, index, mask), extras)

    def _line(self, step: int, scored: ScoredSession, index: int, mask: Masker) -> dict[str, Any]:
        session = scored.session
        trajectory = session.trajectories[index]
        value = None if scored.score.dropped else scored.score.value
        prompt = self._text(trajectory.prompt_ids)
        response = self._text(trajectory.response_ids)
        output, spans = _masked_output(response, self._inserted_spans(trajectory), mask)
        is_final = index == len(session.trajectories) - 1
        metadata = trajectory.metadata
        if is_final:
            metadata = {**metadata, **(session.metadata or {})}
        line = {
            "input": mask.in_record(prompt),
            "output": output,
            "inserted_spans": spans,
            "gts": mask.throughout(to_json_value(scored.row.ground_truth), mask.in_record),
            "score": value,
            "reward": value,
            "reward_error": scored.score.error and mask.in_log(scored.score.error),
            "reward_truncated": scored.score.truncated,
            "step": step,
            "uid": output_key(session.id, index),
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


def _with_extras(line: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    """An extra that has the name of one of the line's own fields gets a prefix."""
    whole = dict(line)
    for key in sorted(extras):
        name = f"extra_{key}" if key in line else key
        whole[name] = extras[key]
    return whole


def _masked_output(text: str, spans: list[tuple[int, int]], mask: Masker) -> tuple[str, list[tuple[int, int]]]:
    """With the spans where they are after masking."""
    masked = mask.in_record(text)
    if masked == text:
        return text, spans
    edges = [0, *chain.from_iterable(spans)]
    lengths = [len(mask.in_record(text[start:end])) for start, end in pairwise(edges)]
    places = [min(place, len(masked)) for place in accumulate(lengths)]
    return masked, list(zip(places[::2], places[1::2], strict=True))


def read_sessions(path: str | Path) -> dict[SessionId, list[dict[str, Any]]]:
    """A dump's lines by session, each session's in the order of its outputs."""
    with Path(path).open(encoding="utf-8") as file:
        lines = [json.loads(line) for line in file]
    sessions: dict[SessionId, list[dict[str, Any]]] = {}
    for line in sorted(lines, key=lambda line: parse_output_key(line["uid"])):
        session_id, _ = parse_output_key(line["uid"])
        sessions.setdefault(session_id, []).append(line)
    return sessions
