"""What a rollout produces."""

import dataclasses
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from rollout.messages import Message
from rollout.metadata import dialogue_turns_of, raw_stop_reason
from rollout.readings import Reading, holding_for
from workers.decoding.requests import Drafts, Generation
from workers.media.refs import Media
from workers.tokens.arrays import Floats, Ints
from workers.tokens.columns import (
    KEPT_SETS,
    ROLLOUT_LOG_PROBS,
    WEIGHT_VERSIONS,
    Column,
    Columns,
    Entries,
    TokenSets,
    laid_out,
)

if TYPE_CHECKING:
    from rollout.environments.remote import EnvironmentHandle


@dataclass(frozen=True)
class Span:
    """One generation's columns of actions, and where it lies in its trajectory."""

    end: int  # The place in the response after its last token.
    columns: Columns


@dataclass
class Trajectory:
    """A prompt and the tokens that followed it. It grows only through its two `append` methods.

    A response that came from elsewhere may have no mask, which means all ones, and no recorded log-probs. An agent
    may edit these lists. All else that the engine recorded is in `spans`, which follow any change to the mask, and in
    `readings`, which count only as far as the tokens are still those that the engine read.
    """

    prompt_ids: list[int]
    response_ids: list[int] = field(default_factory=list)
    response_mask: list[int] | None = None
    rollout_log_probs: list[float] | None = None  # 0.0 where the mask is 0.
    metadata: dict[str, Any] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()  # One for each generation that has columns.
    turn_rewards: dict[int, float] = field(default_factory=dict)  # By the place of the turn's last token.
    messages: list[Message] = field(default_factory=list)  # The response's, once the session has ended.
    readings: tuple[Reading, ...] = ()
    images: list[Any] = field(default_factory=list)  # Those whose placeholders the ids have, in order.
    media: Media = ()  # Where they lie, once the session has ended.

    def __post_init__(self) -> None:
        self.check_lengths()

    @property
    def ids(self) -> list[int]:
        return [*self.prompt_ids, *self.response_ids]

    @property
    def loss_mask(self) -> list[int]:
        return [1] * len(self.response_ids) if self.response_mask is None else self.response_mask

    @property
    def recorded(self) -> list[Column[Any]]:
        """The columns that any span or reading has."""
        of_spans = [column for span in self.spans for column in span.columns]
        return list(dict.fromkeys([*of_spans, *(reading.column for reading in self.readings)]))

    @property
    def top_p_sets(self) -> list[Ints | None] | None:
        """Per token, the kept set that it was sampled from; None where the mask is 0."""
        if KEPT_SETS not in self.recorded:
            return None
        by_place: dict[int, Ints] = {}
        for end, sets in self._pieces(KEPT_SETS):
            by_place.update(enumerate(sets, start=end - len(sets)))
        return [by_place.get(place) if is_trained else None for place, is_trained in enumerate(self.loss_mask)]

    @property
    def weight_versions(self) -> list[int | None] | None:
        """Per token; None where the mask is 0."""
        if WEIGHT_VERSIONS not in self.recorded:
            return None
        versions = cast(Ints, laid_out(self._pieces(WEIGHT_VERSIONS), len(self.response_ids))).tolist()
        return [version if is_trained else None for version, is_trained in zip(versions, self.loss_mask, strict=True)]

    def columns(self) -> Columns:
        """All that the engine recorded, with an entry for each action, or for each token of prompt and response."""
        is_action = np.asarray(self.loss_mask, np.bool_)
        arrays: dict[Column[Any], Entries] = {}
        if self.rollout_log_probs:
            arrays[ROLLOUT_LOG_PROBS] = np.asarray(self.rollout_log_probs, np.float32)[is_action]
        for column in self.recorded:
            if not column.per_token:
                arrays[column] = laid_out(self._pieces(column), len(self.response_ids))[is_action]
        read = defaultdict(list)
        for reading in reversed(self._holding):  # Of two readings of a token, the first counts.
            read[reading.column].append((reading.end, reading.entries))
        for column, pieces in read.items():
            arrays[column] = laid_out(pieces, len(self.prompt_ids) + len(self.response_ids))
        return Columns(arrays)

    @property
    def _holding(self) -> list[Reading]:
        return holding_for(self.readings, self.ids) if self.readings else []

    def _pieces(self, column: Column[Any]) -> list[tuple[int, Any]]:
        return [(span.end, span.columns[column]) for span in self.spans if column in span.columns]

    def append_response_tokens(
        self,
        tokens: Sequence[int],
        log_probs: Sequence[float] | None = None,
        *,
        trainable: bool = True,
        top_p_sets: Sequence[Ints] | None = None,
    ) -> None:
        """Adds sampled tokens with their log-probs, or other tokens without. On an error nothing changes."""
        if not trainable and log_probs is not None:
            raise ValueError("non-trainable response tokens should not pass rollout log probabilities")
        if not trainable and top_p_sets is not None:
            raise ValueError("non-trainable response tokens should not pass top-p sets")
        if top_p_sets is not None and len(top_p_sets) != len(tokens):
            raise ValueError(f"got {len(tokens)} response tokens but {len(top_p_sets)} top-p sets")
        columns = Columns() if top_p_sets is None else Columns({KEPT_SETS: TokenSets.of(top_p_sets)})
        self._append(tokens, log_probs, trainable, columns)

    def append_generation(self, generation: Generation) -> None:
        sampled = len(generation.token_ids)
        for column, entries in generation.columns.items():
            if len(entries) < sampled or (len(entries) > sampled and not column.per_token):
                raise ValueError(f"got {sampled} response tokens but {len(entries)} entries of {column.name}")
        self._append(generation.token_ids, generation.log_probs, True, generation.columns)

    def _append(
        self, tokens: Sequence[int], log_probs: Sequence[float] | None, trainable: bool, columns: Columns
    ) -> None:
        self.check_lengths()
        if log_probs is not None and len(log_probs) != len(tokens):
            raise ValueError(f"got {len(tokens)} response tokens but {len(log_probs)} rollout log probabilities")
        if not len(tokens):
            return
        records_log_probs = self.rollout_log_probs is not None or not self.response_ids
        if trainable:
            if log_probs is None:
                raise ValueError("trainable response tokens require rollout log probabilities")
            if not records_log_probs:
                raise ValueError("cannot append trainable tokens to a response that has no rollout log probabilities")
            if any(self.loss_mask) and (KEPT_SETS in columns) != (KEPT_SETS in self.recorded):
                raise ValueError("either all trainable response tokens have top-p sets, or none has")
        self.response_mask = self.loss_mask + [int(trainable)] * len(tokens)
        self.response_ids = [*self.response_ids, *tokens]
        if records_log_probs:
            added = [0.0] * len(tokens) if log_probs is None else log_probs
            self.rollout_log_probs = [*(self.rollout_log_probs or ()), *added]
        of_actions = Columns({column: entries for column, entries in columns.items() if not column.per_token})
        if of_actions:
            self.spans = (*self.spans, Span(len(self.response_ids), of_actions))
        for column, entries in columns.items():
            if column.per_token:  # The engine did not read the last token that it sampled.
                self.readings = (*self.readings, Reading.of(column, entries, self.ids[:-1]))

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

        An agent may have masked tokens after they were sampled. Their log-probs become 0.
        """
        mask = self.loss_mask
        log_probs: Any = None
        if self.rollout_log_probs is not None:
            pairs = zip(self.rollout_log_probs, mask, strict=True)
            log_probs = array("f", [value if is_trained else 0.0 for value, is_trained in pairs])
        return dataclasses.replace(
            self,
            prompt_ids=cast(list[int], array("i", self.prompt_ids)),
            response_ids=cast(list[int], array("i", self.response_ids)),
            response_mask=cast(list[int], array("b", map(int, mask))),
            rollout_log_probs=log_probs,
            readings=tuple(self._holding),
        )

    def check_top_p_sets(self) -> None:
        """A token outside its set would be trained on as if it were impossible. An empty set has every token."""
        mask = self.loss_mask
        for place, kept in enumerate(self.top_p_sets or ()):
            if not mask[place]:
                continue
            if kept is None or (len(kept) and self.response_ids[place] not in kept):
                raise ValueError(
                    f"replay_top_p is on, but the token at place {place} of the response has mask 1 and was not "
                    "sampled there. Give it mask 0"
                )

    def check_lengths(self) -> None:
        for name, values in [("mask entries", self.response_mask), ("log probabilities", self.rollout_log_probs)]:
            if values is not None and len(values) != len(self.response_ids):
                raise ValueError(f"the response has {len(self.response_ids)} tokens but {len(values)} {name}")


@dataclass(frozen=True)
class Head:
    """The tokens that a single turn has so far, from which another attempt can go on."""

    checksum: int  # Of its prompt and its way of sampling.
    token_ids: Ints
    log_probs: Floats
    columns: Columns

    @classmethod
    def of(cls, checksum: int, generation: Generation) -> "Head":
        ids = np.array(generation.token_ids, np.int32)
        return cls(checksum, ids, np.array(generation.log_probs, np.float32), generation.columns)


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


class CallRecord(NamedTuple):
    """One tool call that was answered."""

    name: str  # Empty if it named none of the session's tools.
    failed: bool  # Its answer was an error, whoever's fault that was.
    seconds: float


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
    tool_calls: list[CallRecord] = field(default_factory=list)
    cut_turns: int = 0  # Replies that agent.max_turn_tokens has ended.
    cut_replies: int = 0  # Those that any limit on tokens has ended, whatever the agent made of it.
    prompt: list[Message] | None = None  # The row's messages with a first observation, if there was one.
    messages: list[Message] = field(default_factory=list)  # The final output's dialogue after the prompt.
    grade: float | None = None  # The environment's own reward.
    environment: "EnvironmentHandle | None" = None  # While it is kept alive for a reward function.
    weight_versions: tuple[int, int] | None = None  # The oldest and the newest that sampled, if they are recorded.
    drafts: Drafts = field(default_factory=Drafts)
    head: Head | None = None  # Of a single turn that may be continued.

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
