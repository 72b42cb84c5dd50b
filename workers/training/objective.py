"""A loss as a list of terms. Each is a weighted sum.

The weights hold the divisor of the whole mini-batch, so the sums of any split into micro-batches and ranks add up to
the same loss and the same gradient.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from configs.errors import LockstepError
from configs.schema import UpdateConfig
from configs.schema.models import AggregationMode
from workers.model.networks import Outputs
from workers.tokens.arrays import Floats
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ENTROPY, IMPORTANCE_WEIGHTS, LOG_PROBS, OLD_ENTROPY, OLD_LOG_PROBS, Column
from workers.tokens.upload import upload
from workers.training.router_losses import RouterTerm

# Each action's share in its mini-batch's loss, by `loss_agg_mode`.
LOSS_WEIGHTS: Column[Floats] = Column("loss_weights")
# A batch lacks these while the training pass is the first to compute the outputs that they follow from.
_LEFT_TO_THE_PASS = (OLD_LOG_PROBS, OLD_ENTROPY, IMPORTANCE_WEIGHTS)
_OUTPUT_BEHIND = {OLD_LOG_PROBS: LOG_PROBS, OLD_ENTROPY: ENTROPY}


def action_weights(
    mini_batch: TokenBatch, config: UpdateConfig, mode: AggregationMode | None = None, counted: Floats | None = None
) -> Floats:
    """By `mode`, or else by the config's. Sequences without actions count for nothing.

    `counted` says how many times each action counts, in the sum and in the divisor, if that is not once.
    """
    counts = mini_batch.action_counts if counted is None else mini_batch.sum_per_sequence(counted)
    sequences = max(int(np.count_nonzero(counts)), 1)
    divisors = {
        "token-mean": counts.sum() or 1,
        "token-sum": 1,
        "seq-mean-token-sum": sequences,
        "seq-mean-token-mean": sequences * np.where(counts > 0, counts, 1),
        "seq-mean-token-sum-norm": sequences * config.loss_scale_factor,
    }
    divisor = np.asarray(divisors[mode or config.loss_agg_mode])
    weights = np.repeat(np.ones(len(counts)) / divisor, mini_batch.action_counts)
    return weights if counted is None else weights * counted


@dataclass(frozen=True)
class Needs:
    """What a term declares. The step's passes, and what travels to the ranks, follow from it."""

    outputs: tuple[Column[Any], ...]  # Of the network.
    columns: tuple[Column[Any], ...] = ()  # Of the batch.
    zero_advantage_has_no_gradient: bool = False  # And no loss, so that such a sequence needs no pass.
    ahead: tuple[Column[Any], ...] = ()  # The columns that `prepare` reads, which no training pass can give in time.


class TermInputs:
    """One micro-batch, as a term reads it: `inputs[column]` is an output or a column, on the device.

    Columns of text stay on the host, in `inputs.batch.columns`.
    """

    def __init__(self, outputs: Outputs, batch: TokenBatch) -> None:
        self.batch = batch
        self._tensors = dict(outputs)
        self._like = next(iter(outputs.values()))

    def __getitem__(self, column: Column[Any]) -> Tensor:
        if column not in self._tensors:
            self._tensors[column] = self._load(column)
        return self._tensors[column]

    def _load(self, column: Column[Any]) -> Tensor:
        if column in self.batch.columns:
            entries = self.batch.columns[column]
            dtype = self._like.dtype if entries.dtype.kind == "f" else torch.int64
            return upload(entries, self._like.device, dtype)
        if _OUTPUT_BEHIND.get(column) in self._tensors:  # The weights are still the old ones.
            return self[_OUTPUT_BEHIND[column]].detach()
        raise LockstepError(f"A loss term reads {column.name}, but does not list it in its `needs`.")


@dataclass(frozen=True)
class TermLoss:
    """It adds `coefficient * (losses * weights).sum()` to the loss. The sum alone is logged under `name`."""

    name: str
    losses: Tensor
    weights: Column[Floats] = LOSS_WEIGHTS  # Or a column from the term's own `prepare`.
    coefficient: float = 1.0
    diagnostics: Mapping[str, Tensor] = field(default_factory=dict)  # Per action. Their plain means are logged.
    ranges: Mapping[str, Tensor] = field(default_factory=dict)  # Per action. Logged as <name>_min and <name>_max.


class LossTerm(ABC):
    """It is pickled to the ranks with each update."""

    @property
    @abstractmethod
    def needs(self) -> Needs: ...

    def prepare(self, mini_batch: TokenBatch) -> Mapping[Column[Any], Any]:
        """Columns of its own, such as the weights of its reduction. This runs on the driver, before any split."""
        return {}

    @abstractmethod
    def loss(self, inputs: TermInputs) -> TermLoss:
        """A micro-batch holds whole sequences, or none."""


@dataclass(frozen=True)
class PassLoss:
    """One micro-batch's part. The sums are by metric name."""

    total: Tensor
    weighted_sums: dict[str, Tensor]
    plain_sums: dict[str, Tensor]
    ranges: dict[str, Tensor]  # The least and the greatest. Without actions there are none.


@dataclass(frozen=True)
class Objective:
    """What a role's updates minimise."""

    terms: Sequence[LossTerm]
    config: UpdateConfig
    router_terms: Sequence[RouterTerm] = ()  # They arise inside the layers, on whichever stage holds each.

    @property
    def columns(self) -> list[Column[Any]]:
        """All that it reads of a batch, on the ranks or ahead."""
        return [*self._on_the_ranks, *self.ahead]

    @property
    def _on_the_ranks(self) -> list[Column[Any]]:
        return [column for term in self.terms for column in term.needs.columns]

    @property
    def ahead(self) -> list[Column[Any]]:
        return [column for term in self.terms for column in term.needs.ahead]

    @property
    def outputs(self) -> list[Column[Any]]:
        declared = [output for term in self.terms for output in term.needs.outputs]
        return declared + [_OUTPUT_BEHIND[column] for column in self._on_the_ranks if column in _OUTPUT_BEHIND]

    @property
    def zero_advantage_has_no_gradient(self) -> bool:
        return not self.router_terms and all(term.needs.zero_advantage_has_no_gradient for term in self.terms)

    def prepare(self, mini_batch: TokenBatch) -> TokenBatch:
        """With the columns that the ranks need, and no others."""
        for column in self.columns:
            if column not in mini_batch.columns and column not in _LEFT_TO_THE_PASS:
                raise LockstepError(f"A loss term needs the column {column.name}, which nothing in this run gives.")
        mini_batch = mini_batch.only(self.columns)
        added: dict[Column[Any], Any] = {LOSS_WEIGHTS: action_weights(mini_batch, self.config)}
        for term in self.terms:
            for column, entries in term.prepare(mini_batch).items():
                if column in added and not np.array_equal(added[column], entries):
                    raise LockstepError(f"Two loss terms prepare a column called {column.name}. Rename one.")
                added[column] = entries
        return mini_batch.only(self._on_the_ranks).with_columns(added)

    def evaluate(self, outputs: Outputs, micro_batch: TokenBatch) -> PassLoss:
        """`micro_batch` is a selection from what `prepare` gave."""
        for output in self.outputs:
            if output not in outputs:
                raise LockstepError(f"A loss term needs the output {output.name}, which this network does not give.")
        inputs = TermInputs({output: outputs[output] for output in self.outputs}, micro_batch)
        parts = [term.loss(inputs) for term in self.terms]

        weighted_sums = {part.name: _logged_sum(part.losses, inputs[part.weights]) for part in parts}
        totals = []
        logged_totals = []
        for weights, losses in _added_by_weights(parts).items():
            totals.append((losses * inputs[weights]).sum())
            logged_totals.append(_logged_sum(losses, inputs[weights]))
        weighted_sums["loss"] = torch.stack(logged_totals).sum()

        plain_sums: dict[str, Tensor] = {}
        ranges: dict[str, Tensor] = {}
        for part in parts:
            ranges |= {name: torch.stack(each.detach().aminmax()) for name, each in part.ranges.items() if len(each)}
            plain_sums |= {name: each.detach().double().sum() for name, each in part.diagnostics.items()}
        return PassLoss(torch.stack(totals).sum(), weighted_sums, plain_sums, ranges)


def _added_by_weights(parts: Sequence[TermLoss]) -> dict[Column[Floats], Tensor]:
    """Terms that reduce alike are added first, and reduced once."""
    added: dict[Column[Floats], Tensor] = {}
    for part in parts:
        scaled = part.coefficient * part.losses
        added[part.weights] = added[part.weights] + scaled if part.weights in added else scaled
    return added


def _logged_sum(losses: Tensor, weights: Tensor) -> Tensor:
    return (losses.detach().double() * weights).sum()
