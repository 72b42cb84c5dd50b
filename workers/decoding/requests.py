"""What an engine is asked, and what it answers."""

import functools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from workers.media.refs import Media, keyed
from workers.tokens.columns import Columns

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: repetition penalty, temperature, top-k, top-p."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = -1  # Off unless positive.
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop_ids: tuple[int, ...] = ()
    records_sets: bool = False  # Return the tokens that top-k and top-p kept at each position.
    records_routes: bool = False  # Return the experts that each token went to.
    banned_ids: tuple[int, ...] = ()  # They get no probability, before any of the rest applies.


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    max_new_tokens: int
    seed: int
    group: int = 0  # The prompt's place in its batch. With `sample` it sets the order of admission.
    sample: int = 0
    session: str | None = None  # Set if a later request may extend this one, so that its cache is worth keeping.
    routes_from: int = 0  # The tokens of the prompt whose routes its sender has already. Never the last one.
    media: Media = ()
    drawn: int = 0  # If it continues a generation that was cut off, the tokens that this had.
    feed: str | None = None  # Set if its sender follows its tokens while they are drawn, under this name.

    @functools.cached_property
    def keyed_ids(self) -> tuple[int, ...]:
        """The prompt, in the form in which it is compared with others."""
        return tuple(keyed(self.prompt_ids, self.media).tolist()) if self.media else self.prompt_ids


class Round(NamedTuple):
    joining: int  # Requests.
    steps: int | None  # None: until all have ended.


class Ending(NamedTuple):
    step: int  # Within its round.
    group: int
    sample: int
    tokens: int


@dataclass(frozen=True)
class Drafts:
    """Counts of speculative decoding."""

    proposed: int = 0  # Tokens.
    accepted: int = 0
    checks: int = 0  # Passes of the model that verified a draft.

    def __add__(self, other: "Drafts") -> "Drafts":
        return Drafts(self.proposed + other.proposed, self.accepted + other.accepted, self.checks + other.checks)


@dataclass(frozen=True)
class Generation:
    """The stop token is included. Log-probs are of the distribution that was sampled; if greedy, at temperature 1.

    `columns` has whatever else the engine recorded. A column per action has an entry for each sampled token. One per
    token is for the tokens that the engine read, and so ends with the token before the last sampled one. It has at
    least an entry for each sampled token, and may reach back to the start of the prompt.
    """

    token_ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    columns: Columns = field(default_factory=Columns)
    drafts: Drafts = Drafts()

    def followed_by(self, piece: "Generation") -> "Generation":
        """`piece` was sampled after this one's last token."""
        if not self.token_ids:
            return piece
        columns = self.columns
        if piece.token_ids:
            columns = Columns.joined([columns, piece.columns.last(len(piece.token_ids))])
        token_ids = self.token_ids + piece.token_ids
        log_probs = self.log_probs + piece.log_probs
        return Generation(token_ids, log_probs, piece.finish_reason, columns, self.drafts + piece.drafts)

    def stopped_after(self, length: int) -> "Generation":
        columns = self.columns.without_last(len(self.token_ids) - length)
        return Generation(self.token_ids[:length], self.log_probs[:length], "stop", columns, self.drafts)
