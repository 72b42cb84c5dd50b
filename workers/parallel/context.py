"""Context parallelism, as in Ulysses.

Where tokens meet, the ranks trade their own tokens of all heads for all tokens of their own heads. So the code for
attention and recurrence runs over the whole prefix tree, as on one device.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from workers.model.attention.interface import PackedAttention
from workers.model.attention.softmax import Softmax
from workers.model.recurrence.interface import PackedRecurrence
from workers.model.recurrence.scans import Convolution, Scan
from workers.parallel.collectives import exchanged_rows, resized


@dataclass(frozen=True)
class HeadTrade:
    """Between ranks that each hold an equal run of a pass's tokens. Tensors are [tokens, heads, ...]."""

    mesh: DeviceMesh | None  # None if one rank holds them all.
    tokens: int  # The tree's. Filler follows them.
    padded_tokens: int

    @property
    def ranks(self) -> int:
        return self.mesh.size() if self.mesh else 1

    def own_heads(self, own_tokens: Tensor) -> Tensor:
        """A head that several ranks read, such as one of a few key heads, goes to each of them."""
        if not self.mesh:
            return own_tokens[: self.tokens]
        heads = own_tokens.shape[1]
        if heads % self.ranks:
            own_tokens = own_tokens.repeat_interleave(math.lcm(heads, self.ranks) // heads, dim=1)
        by_rank = own_tokens.unflatten(1, (self.ranks, -1)).transpose(0, 1)
        return self._traded(by_rank, self.mesh).flatten(0, 1)[: self.tokens]

    def own_tokens(self, own_heads: Tensor) -> Tensor:
        padded = resized(own_heads, 0, self.padded_tokens)
        if not self.mesh:
            return padded
        return self._traded(padded.unflatten(0, (self.ranks, -1)), self.mesh).transpose(0, 1).flatten(1, 2)

    def own_weights(self, per_head: Tensor) -> Tensor:
        return per_head.chunk(self.ranks)[self.mesh.get_local_rank()] if self.mesh else per_head

    def _traded(self, by_rank: Tensor, mesh: DeviceMesh) -> Tensor:
        return exchanged_rows(by_rank, self.ranks, [1] * self.ranks, [1] * self.ranks, mesh)


@dataclass(frozen=True)
class SplitAttention:
    whole: PackedAttention
    trade: HeadTrade

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        trade = self.trade
        query, key, value = (
            trade.own_heads(each[0].transpose(0, 1)).transpose(0, 1)[None] for each in (query, key, value)
        )
        if softmax.sinks is not None:
            softmax = replace(softmax, sinks=trade.own_weights(softmax.sinks))
        output = self.whole.attend(query, key, value, softmax)
        return trade.own_tokens(output[0].transpose(0, 1)).transpose(0, 1)[None]


@dataclass(frozen=True)
class SplitRecurrence:
    whole: PackedRecurrence
    in_blocks: HeadTrade  # For a layer that TP splits, which has gathered its ranks' tokens.
    elsewhere: HeadTrade

    def recur(self, scan: Scan) -> Tensor:
        is_gathered = len(scan.inputs[0]) * self.in_blocks.ranks == self.in_blocks.padded_tokens
        trade = self.in_blocks if is_gathered else self.elsewhere
        if not isinstance(scan, Convolution):
            return self._traded(scan, trade)
        channels = len(scan.weight)  # Unlike heads, nothing says that the ranks divide them.
        padded = channels + -channels % trade.ranks
        weights = {name: resized(weight, 0, padded) for name, weight in scan.weights.items()}
        return self._traded(scan.with_tensors([resized(scan.inputs[0], 1, padded)], weights), trade)[:, :channels]

    def _traded(self, scan: Scan, trade: HeadTrade) -> Tensor:
        weights = {name: trade.own_weights(weight) for name, weight in scan.weights.items()}
        return trade.own_tokens(self.whole.recur(scan.with_tensors(map(trade.own_heads, scan.inputs), weights)))
