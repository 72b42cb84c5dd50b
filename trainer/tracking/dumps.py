"""Writes samples as `<step>.jsonl`, one line per output."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reward.score import to_json_value
from trainer.collect import ScoredSession
from trainer.durable import write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Dumper:
    tokenizer: Any
    with_token_ids: bool

    def write(self, folder: str, step: int, sessions: Sequence[ScoredSession]) -> None:
        lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in self.lines(step, sessions))
        write_atomically(Path(folder).expanduser() / f"{step}.jsonl", lines)

    def lines(self, step: int, sessions: Sequence[ScoredSession]) -> Iterator[dict[str, Any]]:
        # An extra called score is the score itself.
        extra_keys = sorted({key for scored in sessions for key in scored.score.extras} - {"score"})
        for scored in sorted(sessions, key=lambda scored: scored.session.id):
            session, value = scored.session, None if scored.score.dropped else scored.score.value
            for index, trajectory in enumerate(session.trajectories):
                line = {
                    "input": self.tokenizer.decode(trajectory.prompt_ids, skip_special_tokens=True),
                    "output": self.tokenizer.decode(trajectory.response_ids, skip_special_tokens=True),
                    "gts": to_json_value(scored.row.ground_truth),
                    "score": value,
                    "reward": value,
                    "reward_error": scored.score.error,
                    "reward_truncated": scored.score.truncated,
                    "step": step,
                    "uid": f"{session.id.uid}_{session.id.session_id}_{index}",
                    "is_final": index == len(session.trajectories) - 1,
                    "data_source": scored.row.data_source,
                    "stop_reason": session.stop_reason,
                    "format_version": FORMAT_VERSION,
                }
                if self.with_token_ids:
                    line["prompt_ids"], line["response_ids"] = trajectory.prompt_ids, trajectory.response_ids
                    line["response_mask"] = trajectory.loss_mask
                    line["rollout_log_probs"] = trajectory.rollout_log_probs
                yield line | {
                    f"extra_{key}" if key in line else key: scored.score.extras.get(key) for key in extra_keys
                }
