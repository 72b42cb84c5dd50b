"""What a rollout produces."""

import dataclasses
import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from rollout.metadata import dialogue_turns_of, raw_stop_reason
from workers.arrays import Ints
from workers.decoding.requests import Generation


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
    top_p_sets: list[Ints | None] | None = None  # Per token, what it was sampled from; None where the mask is 0.
    turn_rewards: dict[int, float] = field(default_factory=dict)  # By the place of the turn's last token.

    def __post_init__(self) -> None:
        self.check_lengths()

    @property
    def ids(self) -> list[int]:
        return [*self.prompt_ids, *self.response_ids]

    @property
    def loss_mask(self) -> list[int]:
        return [1] * len(self.response_ids) if self.response_mask is None else self.response_mask

    def append_response_tokens(
        self,
        tokens: Sequence[int],
        log_probs: Sequence[float] | None = None,
        *,
        trainable: bool = True,
        top_p_sets: Sequence[Ints] | None = None,
    ) -> None:
        """Adds sampled tokens with their log-probs, or other tokens without. On an error nothing changes."""
        self.check_lengths()
        if not trainable and log_probs is not None:
            raise ValueError("non-trainable response tokens should not pass rollout log probabilities")
        if log_probs is not None and len(log_probs) != len(tokens):
            raise ValueError(f"got {len(tokens)} response tokens but {len(log_probs)} rollout log probabilities")
        if not trainable and top_p_sets is not None:
            raise ValueError("non-trainable response tokens should not pass top-p sets")
        if top_p_sets is not None and len(top_p_sets) != len(tokens):
            raise ValueError(f"got {len(tokens)} response tokens but {len(top_p_sets)} top-p sets")
        if not len(tokens):
            return
        if trainable and log_probs is None:
            raise ValueError("trainable response tokens require rollout log probabilities")
        records_log_probs = self.rollout_log_probs is not None or not self.response_ids
        if trainable and not records_log_probs:
            raise ValueError("cannot append trainable tokens to a response that has no rollout log probabilities")
        if trainable and any(self.loss_mask) and (top_p_sets is None) != (self.top_p_sets is None):
            raise ValueError("either all trainable response tokens have top-p sets, or none has")
        if top_p_sets is not None or self.top_p_sets is not None:
            before = self.top_p_sets or [None] * len(self.response_ids)
            self.top_p_sets = [*before, *([None] * len(tokens) if top_p_sets is None else top_p_sets)]
        self.response_mask = self.loss_mask + [int(trainable)] * len(tokens)
        self.response_ids = [*self.response_ids, *tokens]
        if records_log_probs:
            added = [0.0] * len(tokens) if log_probs is None else log_probs
            self.rollout_log_probs = [*(self.rollout_log_probs or ()), *added]

    def append_generation(self, generation: Generation) -> None:
        self.append_response_tokens(generation.token_ids, generation.log_probs, top_p_sets=generation.top_p_sets)

    def add_turn_reward(self, reward: float) -> None:
        """For the turn that was sampled last."""
        if not math.isfinite(reward) or not any(self.loss_mask):
            raise ValueError(f"a turn reward must be finite and follow a sampled token, but got {reward!r}")
        last = self.turn_ends[-1]
        self.turn_rewards[last] = self.turn_rewards.get(last, 0.0) + float(reward)

    @property
    def turn_ends(self) -> list[int]:
        """The place of the last token of each run of sampled tokens."""
        return [place for place, (own, after) in enumerate(pairwise([*self.loss_mask, 0])) if own and not after]

    def compacted(self) -> "Trajectory":
        """A finished copy in typed arrays, which read like lists: 9 bytes per token in place of about 75.

        An agent may have masked tokens after they were sampled. What was recorded for them is left out.
        """
        mask = self.loss_mask
        sets = self.top_p_sets and [kept if own else None for kept, own in zip(self.top_p_sets, mask, strict=True)]
        log_probs = self.rollout_log_probs and [
            value if own else 0.0 for value, own in zip(self.rollout_log_probs, mask, strict=True)
        ]

        def packed(kind: str, values: Any) -> Any:
            return None if values is None else array(kind, values)

        return dataclasses.replace(
            self,
            prompt_ids=packed("i", self.prompt_ids),
            response_ids=packed("i", self.response_ids),
            response_mask=packed("b", map(int, mask)),
            rollout_log_probs=packed("f", log_probs),
            top_p_sets=sets,
        )

    def check_top_p_sets(self) -> None:
        """A token outside its set would be trained on as if it were impossible. An empty set has every token."""
        for place, kept in enumerate(self.top_p_sets or ()):
            is_trained = self.response_mask is None or self.response_mask[place]
            if is_trained and (kept is None or (len(kept) and self.response_ids[place] not in kept)):
                raise ValueError(
                    f"replay_top_p is on, but the token at place {place} of the response has mask 1 and was not "
                    "sampled there. Give it mask 0"
                )

    def check_lengths(self) -> None:
        for name, values in [
            ("mask entries", self.response_mask),
            ("log probabilities", self.rollout_log_probs),
            ("top-p sets", self.top_p_sets),
        ]:
            if values is not None and len(values) != len(self.response_ids):
                raise ValueError(f"the response has {len(self.response_ids)} tokens but {len(values)} {name}")


class SessionId(NamedTuple):
    uid: str  # Names the drawn prompt, and so the group.
    session_id: int


@dataclass(frozen=True)
class ToolUse:
    """Counts of one tool's calls that ran."""

    calls: int = 0
    faults: int = 0  # It broke, or its service did. A refusal of the model's arguments is none.
    cuts: int = 0
    first_fault: str = ""

    def __add__(self, other: "ToolUse") -> "ToolUse":
        first_fault = self.first_fault or other.first_fault
        return ToolUse(self.calls + other.calls, self.faults + other.faults, self.cuts + other.cuts, first_fault)


@dataclass(frozen=True)
class Session:
    """One attempt at one prompt."""

    id: SessionId
    trajectories: list[Trajectory]
    metadata: dict[str, Any]  # Plain JSON values.
    answer: str = ""  # The final response as text, tool output included, without special tokens.
    last_reply: str = ""  # Its last run of sampled tokens.
    score: float | None = None  # The agent's own.
    error: str | None = None
    discarded: bool = False
    tool_use: dict[str, ToolUse] = field(default_factory=dict)  # By the tool's name.

    @property
    def final(self) -> Trajectory:
        return self.trajectories[-1]

    @property
    def stop_reason(self) -> str:
        return raw_stop_reason(self.metadata)

    @property
    def num_turns(self) -> int:
        """verl's count: the prompt, each reply and each round between two replies."""
        return dialogue_turns_of(self.metadata)


def output_key(session: SessionId, index: int) -> str:
    return f"{session.uid}_{session.session_id}_{index}"


def parse_output_key(key: str) -> tuple[SessionId, int]:
    """A uid may hold underscores. A key of any other form is a session of its own."""
    if parts := re.fullmatch(r"(.+)_([0-9]{1,18})_([0-9]{1,18})", key, re.DOTALL):
        return SessionId(parts[1], int(parts[2])), int(parts[3])
    return SessionId(key, -1), 0
