"""Checks the routes in a server's reply, and gives them the form of the column."""

import numpy as np

from workers.tokens.arrays import Ints
from workers.tokens.routes import ExpertSizes


def routes_in_reply(sent: Ints | None, tokens: int, sizes: ExpertSizes) -> Ints:
    """`sent` is [tokens, layers, chosen], or the same numbers in a row. A ValueError says what is wrong with it."""
    shape = (tokens, sizes.depth, sizes.chosen)
    if sent is None:
        raise ValueError("it has no routed experts")
    if sent.shape not in (shape, (tokens * sizes.depth * sizes.chosen,)):
        raise ValueError(f"its routed experts have the shape {sent.shape}, and not {shape}")
    if sent.min() < 0 or sent.max() >= sizes.experts:
        raise ValueError(f"it names an expert outside 0..{sizes.experts - 1}")
    routes = sent.reshape(shape).astype(sizes.route_dtype)
    # The servers send zeros for dense layers and for tokens that they did not record. With one expert a token, only
    # zeros in all layers can be told from a route.
    is_missing = ~routes.any(axis=2 if sizes.chosen > 1 else (1, 2))
    repeats = (np.diff(np.sort(routes, axis=2), axis=2) == 0).any(axis=2)
    if repeats[~is_missing].any():
        raise ValueError("it sends a token to one expert twice")
    routes[is_missing] = -1
    return routes
