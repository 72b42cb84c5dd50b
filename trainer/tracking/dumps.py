"""Samples as `<step>.jsonl`, one line per output."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from configs.secrets import masked
from rollout.json_values import to_json_value
from rollout.trajectory import SessionId, Trajectory, output_key, parse_output_key
from trainer.collect import ScoredSession
from trainer.durable import write_atomically

FORMAT_VERSION = 1
SAMPLE_COLUMNS = ("step", "uid", "input", "output", "gts", "score")  # What trackers show of a line.


@dataclass(frozen=True)
class Dumper:
    tokenizer: Any
    with_token_ids: bool
    secrets: Sequence[str] = ()  # An error's text may quote one.

    def write(self, folder: str | Path, step: int, sessions: Sequence[ScoredSession]) -> None:
        lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in self.lines(step, sessions))
        write_atomically(Path(folder).expanduser() / f"{step}.jsonl", lines)

    def lines(self, step: int, sessions: Sequence[ScoredSession]) -> Iterator[dict[str, Any]]:
        # An extra called score is the score itself.
        extra_keys = sorted({key for scored in sessions for key in scored.score.extras} - {"score"})
        for scored in sorted(sessions, key=lambda scored: scored.session.id):
            session = scored.session
            value = None if scored.score.dropped else scored.score.value
            for index, trajectory in enumerate(session.trajectories):
                is_final = index == len(session.trajectories) - 1
                line = {
                    "input": self.tokenizer.decode(list(trajectory.prompt_ids), skip_special_tokens=True),
                    "output": self.tokenizer.decode(list(trajectory.response_ids), skip_special_tokens=True),
                    "inserted_spans": self._inserted_spans(trajectory),
                    "gts": to_json_value(scored.row.ground_truth),
                    "score": value,
                    "reward": value,
                    "reward_error": scored.score.error and masked(scored.score.error, self.secrets),
                    "reward_truncated": scored.score.truncated,
                    "step": step,
                    "uid": output_key(session.id, index),
                    "is_final": is_final,
                    "data_source": scored.row.data_source,
                    "stop_reason": session.stop_reason,
                    "error": session.error and masked(session.error, self.secrets),
                    "metadata": {**trajectory.metadata, **(session.metadata or {})}
                    if is_final
                    else trajectory.metadata,
                    "format_version": FORMAT_VERSION,
                }
                if self.with_token_ids:
                    line["prompt_ids"] = list(trajectory.prompt_ids)
                    line["response_ids"] = list(trajectory.response_ids)
                    line["response_mask"] = list(trajectory.loss_mask)
                    line["rollout_log_probs"] = to_json_value(trajectory.rollout_log_probs)
                    line["turn_rewards_at"] = sorted(trajectory.turn_rewards.items())
                    line["top_p_sets"] = to_json_value(trajectory.top_p_sets)
                yield line | {
                    f"extra_{key}" if key in line else key: scored.score.extras.get(key) for key in extra_keys
                }

    def _inserted_spans(self, trajectory: Trajectory) -> list[tuple[int, int]]:
        """The characters of the output that the model did not sample."""
        if all(mask := trajectory.loss_mask):
            return []
        edges = np.flatnonzero(np.diff([1, *mask, 1]))
        ids = list(trajectory.response_ids)
        places = [len(self.tokenizer.decode(ids[:edge], skip_special_tokens=True)) for edge in edges]
        return list(zip(places[::2], places[1::2], strict=True))


def read_sessions(path: str | Path) -> dict[SessionId, list[dict[str, Any]]]:
    """A dump's lines by session, each session's in the order of its outputs."""
    with Path(path).open(encoding="utf-8") as file:
        lines = [json.loads(line) for line in file]
    sessions: dict[SessionId, list[dict[str, Any]]] = {}
    for line in sorted(lines, key=lambda line: parse_output_key(line["uid"])):
        sessions.setdefault(parse_output_key(line["uid"])[0], []).append(line)
    return sessions
