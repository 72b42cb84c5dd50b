"""What an engine is asked, and what it answers."""

from dataclasses import dataclass
from typing import Literal

from workers.arrays import Ints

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


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    max_new_tokens: int
    seed: int
    group: int = 0  # The prompt's place in its batch. It picks the replica, and with `sample` the order of admission.
    sample: int = 0
    session: str | None = None  # Set if a later request may extend this one, so that its cache is worth keeping.


@dataclass(frozen=True)
class Generation:
    """The stop token is included. Log-probs are of the distribution that was sampled; if greedy, at temperature 1."""

    token_ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    top_p_sets: list[Ints] | None = None
