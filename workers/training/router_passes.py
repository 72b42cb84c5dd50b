"""What a rank does with its routers in a run of micro-batches: it replays routes, adds their losses, and counts."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from workers.model.experts.routing import Routers, RouterScores, Routing
from workers.parallel.dims import ParallelDims
from workers.parallel.share import Share
from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.routes import ROUTES, in_batch_order, in_packed_order
from workers.tokens.upload import upload
from workers.training.router_losses import RouterTerm


@dataclass(frozen=True)
class RouterTask:
    """What the driver asks for. `tokens` and `loads` are the whole mini-batch's, if a term needs them."""

    records_routes: bool = False
    terms: Sequence[RouterTerm] = ()
    tokens: int = 1
    loads: Ints | None = None


@dataclass(frozen=True)
class RouterReport:
    """Of one data-parallel copy, over all its ranks. A shared token counts once for each of its sequences."""

    loads: Ints  # [layers, experts]: the tokens that went to each.
    losses: dict[str, float]  # By term: its part of the sum over the layers.
    routes: Ints | None  # For each token of its micro-batches.


class RouterPasses:
    def __init__(self, routers: Routers, dims: ParallelDims, device: torch.device, task: RouterTask) -> None:
        self._routers = routers
        self._dims = dims
        self._device = device
        self._task = task
        depth, experts, _ = routers.sizes
        given = np.zeros((depth, experts)) if task.loads is None else task.loads
        self._shares = upload(given / given.sum(-1, keepdims=True).clip(min=1), device, torch.float32)
        self._loads = torch.zeros(depth, 1 + experts, dtype=torch.int64, device=device)  # The first is for -1.
        self._losses = torch.zeros(len(task.terms), dtype=torch.float64, device=device)
        self._recorded: list[tuple[Tensor, Ints]] = []

    @contextlib.contextmanager
    def forward(self, batch: TokenBatch, share: Share) -> Iterator[None]:
        places = share.packed.places
        counts = np.bincount(places[places >= 0], minlength=share.size)[share.tokens]
        sequences = upload(counts * share.counts_tokens, self._device)
        losses_by_layer: dict[int, Tensor] = {}

        def loss_at(scores: RouterScores) -> Tensor:
            weights = sequences / self._task.tokens
            sums = [(term.losses(scores, self._shares[scores.layer]) * weights).sum() for term in self._task.terms]
            losses_by_layer[scores.layer] = torch.stack(sums).detach()
            scaled = [term.coefficient * total for term, total in zip(self._task.terms, sums, strict=True)]
            return torch.stack(scaled).sum() * self._dims.loss_scale

        routing = Routing(loss_at=loss_at if self._task.terms else None)
        if ROUTES in batch.columns:
            replayed = in_packed_order(batch.columns[ROUTES], places, share.size)[share.tokens]
            routing.replayed = upload(replayed, self._device, torch.int32)
        with self._routers.during(routing):
            yield
        routes = self._routers.routes_of(routing, len(sequences), self._device)
        routing.chosen.clear()  # A recomputed layer keeps its routing until the backward pass.
        by_layer = routes.transpose(0, 1)
        self._loads.scatter_add_(1, by_layer.flatten(1).long() + 1, sequences[:, None].expand_as(by_layer).flatten(1))
        for losses in losses_by_layer.values():
            self._losses += losses
        if self._task.records_routes:
            of_all_tokens = routes.new_full((share.size, *routes.shape[1:]), -1)
            of_all_tokens[share.tokens] = routes
            self._recorded.append((of_all_tokens, places))

    def report(self) -> RouterReport:
        """Every rank must call it."""
        self._dims.reduce_over_pass(self._loads, dist.ReduceOp.SUM)
        if self._task.terms:
            self._dims.reduce_over_pass(self._losses, dist.ReduceOp.SUM)
        losses = {term.name: total for term, total in zip(self._task.terms, self._losses.tolist(), strict=True)}
        routes = self._routes() if self._task.records_routes else None
        return RouterReport(self._loads[:, 1:].cpu().numpy(), losses, routes)

    def _routes(self) -> Ints:
        sizes = self._routers.sizes
        parts = [sizes.blank_routes(0)]
        for routes, places in self._recorded:
            self._dims.reduce_over_pass(routes, dist.ReduceOp.MAX)
            parts.append(in_batch_order(routes.cpu().numpy().astype(sizes.route_dtype), places))
        return np.concatenate(parts)
