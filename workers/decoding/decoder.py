"""What a batch of responses asks of the model and its caches."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from workers.decoding.cache import Past
from workers.media.refs import Media


class Decoder(Protocol):
    """Holds the caches of a list of responses. Logits are fp32, [responses, vocabulary]."""

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        counts: Sequence[int],
        pasts: Sequence[Past | None],
        media: Sequence[Media] = (),
    ) -> Tensor:
        """Appends counts[i] responses to prompts[i], and returns their first logits. Prompts are keyed by `media`."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Feeds every response its latest token."""

    def keep(self, order: Sequence[int]) -> None:
        """Keeps only these responses, in this order."""

    def past(self, response: int, tokens: Sequence[int]) -> Past | None:
        """A copy of a response's cache, if a later `start` can use one. `tokens` are its prompt's and its own."""

    def close(self) -> None: ...
