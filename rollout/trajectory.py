"""What a rollout produces."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class Trajectory:
    """A prompt and the tokens that followed it. It grows only through `append_response_tokens`.

    A response that came from elsewhere may have no mask, which means all ones, and no recorded log-probs.
    """

    prompt_ids: list[int]
    response_ids: list[int] = field(default_factory=list)
    response_mask: list[int] | None = None
    rollout_log_probs: list[float] | None = None  # 0.0 where the mask is 0.
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._check_lengths()

    @property
    def loss_mask(self) -> list[int]:
        return [1] * len(self.response_ids) if self.response_mask is None else self.response_mask

    def append_response_tokens(
        self, tokens: Sequence[int], log_probs: Sequence[float] | None = None, *, trainable: bool = True
    ) -> None:
        """Adds sampled tokens with their log-probs, or other tokens without. On an error nothing changes."""
        self._check_lengths()
        if not trainable and log_probs is not None:
            raise ValueError("non-trainable response tokens should not pass rollout log probabilities")
        if log_probs is not None and len(log_probs) != len(tokens):
            raise ValueError(f"got {len(tokens)} response tokens but {len(log_probs)} rollout log probabilities")
        if not len(tokens):
            return
        if trainable and log_probs is None:
            raise ValueError("trainable response tokens require rollout log probabilities")
        records_log_probs = self.rollout_log_probs is not None or not self.response_ids
        if trainable and not records_log_probs:
            raise ValueError("cannot append trainable tokens to a response that has no rollout log probabilities")
        self.response_mask = self.loss_mask + [int(trainable)] * len(tokens)
        self.response_ids = [*self.response_ids, *tokens]
        if records_log_probs:
            added = [0.0] * len(tokens) if log_probs is None else log_probs
            self.rollout_log_probs = [*(self.rollout_log_probs or ()), *added]

    def _check_lengths(self) -> None:
        for name, values in [("mask entries", self.response_mask), ("log probabilities", self.rollout_log_probs)]:
            if values is not None and len(values) != len(self.response_ids):
                raise ValueError(f"the response has {len(self.response_ids)} tokens but {len(values)} {name}")


class SessionId(NamedTuple):
    uid: str  # Names the drawn prompt, and so the group.
    session_id: int


@dataclass(frozen=True)
class Session:
    """One attempt at one prompt."""

    id: SessionId
    trajectories: list[Trajectory]
    stop_reason: str
    answer: str  # The final response as text, without special tokens.

    @property
    def final(self) -> Trajectory:
        return self.trajectories[-1]
