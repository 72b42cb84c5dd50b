"""Which experts each token went to, as a column.

An entry is [layers, experts per token]. As on the servers, its layers are all of the model's. -1 stands for a dense
layer, and for a token whose route is not known: a pass routes that one by itself.
"""

from typing import NamedTuple

import numpy as np

from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import Column
from workers.tokens.prefix_tree import build_tree

ROUTES: Column[Ints] = Column("routed_experts", per_token=True, read_by_model=True)


class ExpertSizes(NamedTuple):
    depth: int  # With the dense layers.
    experts: int  # In a layer.
    chosen: int  # By a token, in a layer.

    @property
    def route_dtype(self) -> np.dtype[np.signedinteger]:
        """Routes are by far the largest column, and 128 experts fit one byte."""
        return np.min_scalar_type(-self.experts)

    def blank_routes(self, tokens: int) -> Ints:
        return np.full((tokens, self.depth, self.chosen), -1, self.route_dtype)


def in_packed_order(routes: Ints, places: Ints, size: int) -> Ints:
    """Of the routes that sequences have for a token that they share, the first that is known counts."""
    known = np.flatnonzero((places >= 0) & (routes.max(axis=(1, 2)) >= 0))
    filled, firsts = np.unique(places[known], return_index=True)
    packed = np.full((size, *routes.shape[1:]), -1, routes.dtype)
    packed[filled] = routes[known[firsts]]
    return packed


def in_batch_order(packed: Ints, places: Ints) -> Ints:
    routes = packed[places]
    routes[places < 0] = -1
    return routes


def with_agreed_routes(batch: TokenBatch) -> TokenBatch:
    """Gives all the sequences that share a prefix one route for it, so that no later split of the batch changes it."""
    sequences = np.flatnonzero(batch.action_counts).tolist()
    tree = build_tree([batch.inputs(sequence) for sequence in sequences])
    places = batch.places_in(dict(zip(sequences, tree.paths, strict=True)))
    packed = in_packed_order(batch.columns[ROUTES], places, max(len(tree.tokens), 1))
    return batch.with_columns({ROUTES: in_batch_order(packed, places)})


def loads_of(batch: TokenBatch, sizes: ExpertSizes) -> Ints:
    """[layers, experts]: how many of the tokens that a model reads are known to go to each."""
    read = batch.input_tokens()
    loads = np.zeros((sizes.depth, sizes.experts), np.int64)
    for layer in range(sizes.depth):
        chosen = batch.columns[ROUTES][read, layer]
        loads[layer] = np.bincount(chosen[chosen >= 0], minlength=sizes.experts)
    return loads
