"""The bytes that a role's collectives bring into one node, in an update or in a run of forward passes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from configs.roles import RoleSpec
from configs.schema import ShardingConfig
from trainer.preflight.shapes import ModelShape
from workers.parallel.dims import ParallelDims

# A GPU's links within its node are about this much faster than its network card.
_SPEED_WITHIN_NODE = 9


class Traffic(NamedTuple):
    between_nodes: float = 0
    within_node: float = 0  # What all of the node's devices receive from one another.

    def __str__(self) -> str:
        within = f"{self.within_node / 1e9:,.1f} GB within"
        return (
            f"{self.between_nodes / 1e9:,.1f} GB into a node and {within} it"
            if self.between_nodes
            else f"{within} the node"
        )

    @property
    def cost(self) -> float:
        """In bytes between nodes that would take as long."""
        return self.between_nodes + self.within_node / _SPEED_WITHIN_NODE


@dataclass(frozen=True)
class Passes:
    """The micro-batches of one data-parallel copy."""

    role: RoleSpec
    shape: ModelShape
    dims: ParallelDims
    node_size: int
    compute_bytes: int
    count: int
    tokens: float  # Of each, on one context-parallel rank.

    @property
    def traffic(self) -> Traffic:
        parts = [*self._of_parameters(), *self._of_tokens()]
        return Traffic(*map(sum, zip(*parts, strict=True)))

    @property
    def idle_share(self) -> float:
        """Of a pipeline: while it fills and drains, and while stages wait for the slowest."""
        shape = self.shape
        stages = self.dims.pipeline
        head = shape.vocabulary * shape.width / shape.visited_per_layer if self.role.outputs == "log_probs" else 0
        slowest = max(math.ceil(shape.layers / stages), shape.layers // stages + head)  # In layers' worth of work.
        return 1 - (shape.layers + head) / stages / slowest * self.count / (self.count + stages - 1)

    @property
    def _reduces(self) -> bool:
        """An adapter's gradients are too few to count."""
        return self.role.trains and not self.role.model.uses_lora

    def _of_parameters(self) -> Iterator[Traffic]:
        shape = self.shape
        dims = self.dims
        sharding = self.role.sharding
        experts = shape.in_experts / dims.pipeline
        in_layers = (shape.in_layers - shape.in_experts) / dims.pipeline / dims.tensor
        outer = shape.beside_layers(dims.pipeline, has_head=self.role.outputs == "log_probs")
        expert_stride = dims.expert if dims.expert > 1 else dims.tensor
        gathers_of_a_layer = 2 * self.count if self.role.trains else self.count
        # The parameters that a rank computes with, their shards, the distance between those, and their gathers.
        groups = [
            (in_layers, dims.shards, dims.tensor, gathers_of_a_layer),
            (experts / dims.expert, dims.expert_shards, expert_stride, gathers_of_a_layer),
            (outer, dims.shards * dims.tensor, 1, self.count if self.role.trains else 1),
        ]
        for parameters, shards, stride, gathers in groups:
            gathered = parameters * self.compute_bytes * (1 if sharding.keep_gathered else gathers)
            yield self._around_ring(gathered, shards, stride)
            if self._reduces and isinstance(sharding, ShardingConfig):
                gradients = parameters * (2 if sharding.reduce_dtype == "bf16" else 4)
                yield self._around_ring(gradients * (1 if sharding.reduce_once else self.count), shards, stride)
                copies = dims.devices_per_stage // (shards * stride)
                yield self._around_ring(2 * gradients / shards, copies, shards * stride)
        if self._reduces and dims.pipeline > 1 and self.role.outputs == "log_probs" and shape.is_tied:
            # The two ends add up their gradients of the embeddings.
            yield self._between_stages(4 * shape.embedding / (dims.shards * dims.tensor))

    def _of_tokens(self) -> Iterator[Traffic]:
        shape = self.shape
        dims = self.dims
        directions = 2 if self.role.trains else 1
        layers = math.ceil(shape.layers / dims.pipeline)
        runs = 2 + self.role.model.recomputed_of(layers) / layers if self.role.trains else 1
        per_number = self.count * self.tokens * self.compute_bytes
        in_each_layer = runs * per_number / dims.pipeline
        # Attention and the MLP each gather their tokens, and reduce them.
        blocks = 2 * shape.layers - shape.expert_layers
        yield self._around_ring(in_each_layer * blocks * 2 * shape.width, dims.tensor, 1)
        heads = 2 * (shape.query_width + shape.key_width) / dims.tensor
        yield self._all_to_all(in_each_layer * shape.layers * heads, dims.context, dims.tensor)
        routed = 2 * shape.chosen_experts * shape.width / dims.tensor
        yield self._all_to_all(in_each_layer * shape.expert_layers * routed, dims.expert, 1)
        if dims.pipeline > 1:
            yield self._between_stages(directions * per_number * shape.width / dims.tensor)

    def _between_stages(self, size: float) -> Traffic:
        """Each rank gets that many bytes."""
        received = size * self.node_size
        return Traffic(received, 0) if self.dims.devices > self.node_size else Traffic(0, received)

    def _around_ring(self, size: float, ranks: int, stride: int) -> Traffic:
        """A gather or a scatter of that many bytes in all. Each ring enters a node once."""
        on_node = self._on_node(ranks, stride)
        received = size * (ranks - 1) / ranks * self.node_size
        between = received / on_node if on_node < ranks else 0
        return Traffic(between, received - between)

    def _all_to_all(self, size: float, ranks: int, stride: int) -> Traffic:
        """Each rank deals out that many bytes evenly."""
        on_node = self._on_node(ranks, stride)
        from_each = size / ranks * self.node_size
        return Traffic(from_each * (ranks - on_node), from_each * (on_node - 1))

    def _on_node(self, ranks: int, stride: int) -> int:
        return min(ranks, max(self.node_size // stride, 1))
