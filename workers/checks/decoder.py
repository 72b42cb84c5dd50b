"""Compares a replica's decoder with its model's own forward, on the device and with the weights that it holds."""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from workers.checks.attention import block_errors, check_tree_attention
from workers.checks.verdict import Part, Verdict, judge, kernel_limit
from workers.decoding.graphs import Capture
from workers.decoding.replica import Decoder, Replica
from workers.model.attention import using_attention
from workers.upload import upload

# Both sides round in every layer: on small real models, a sound decoder differs by 0.05 to 0.08.
_BF16_LIMIT = 0.3


@torch.no_grad()
def check_decoder(replica: Replica) -> list[Verdict]:
    """Each part is tried with what would replace the failed ones before it."""
    if not replica.fast_paths.packing:
        return []
    device = dataclasses.replace(replica.device, dtype=replica.model.dtype)
    shapes = replica.fast_paths.attention_shapes
    verdicts = check_tree_attention(device, shapes, trains=False) if replica.fast_paths.tree_kernel else []
    avoid_parts(replica, {verdict.part for verdict in verdicts if verdict.problem})
    if not replica.fast_paths.packing:
        return verdicts
    limit = kernel_limit(device.dtype) if device.dtype == torch.float32 else _BF16_LIMIT
    decoder = judge(Part.DECODER, device, kernel_limit(device.dtype), lambda: block_errors(device, shapes))
    if not decoder.problem:
        decoder = judge(Part.DECODER, device, limit, lambda: _logit_errors(replica, None))
    if decoder.problem or replica.capture is None:
        return [*verdicts, decoder]
    return [*verdicts, decoder, judge(Part.GRAPHS, device, limit, lambda: _logit_errors(replica, replica.capture))]


def avoid_parts(replica: Replica, failed: Collection[Part]) -> None:
    if Part.TREE_KERNEL in failed:
        replica.fast_paths = dataclasses.replace(replica.fast_paths, tree_kernel=False)
    if Part.SDPA_PER_NODE in failed or Part.DECODER in failed:
        replica.fast_paths = dataclasses.replace(replica.fast_paths, packing=False)
    if Part.GRAPHS in failed:
        replica.capture = None


def _logit_errors(replica: Replica, capture: Capture | None) -> Iterator[float]:
    """One for each kind of call. It is the median of its rows, since a rounding can send a token to another expert."""
    model, device = replica.model, replica.device.torch_device
    tokens = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=(3, 16))
    tokens[1, :6] = tokens[0, :6]  # The first two answer one prompt, and the third's prompt begins like it.
    tokens[2, :3] = tokens[0, :3]
    with using_attention(model, replica.fast_paths.own_attention):
        exact = model(input_ids=upload(tokens, device), use_cache=False).logits.float()
    if not exact.isfinite().all():  # No decoder would do better. Sampling says what is wrong.
        yield 0.0
        return
    with replica.decoder(capture) as decoder:
        for logits, places in _decoded(decoder, tokens.tolist(), device):
            theirs = _centered(torch.stack([exact[row, position] for row, position in places]))
            errors = (_centered(logits) - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)
            yield float(errors.median())


def _decoded(
    decoder: Decoder, rows: list[list[int]], device: torch.device
) -> Iterator[tuple[Tensor, list[tuple[int, int]]]]:
    """Logits, with the row and position of each: of a prefill, of steps as a response leaves, and of a second turn."""

    def steps(places: list[tuple[int, int]], count: int) -> tuple[Tensor, list[tuple[int, int]]]:
        logits, read = [], []
        for _ in range(count):
            places = [(row, position + 1) for row, position in places]
            fed = upload([rows[row][position] for row, position in places], device)
            logits.append(decoder.advance(fed).clone())  # A graph's next replay overwrites them.
            read += places
        return torch.cat(logits), read

    yield decoder.start([rows[0][:6], rows[2][:4]], [2, 1], [None, None]), [(0, 5), (1, 5), (2, 3)]
    yield steps([(0, 5), (1, 5), (2, 3)], 2)
    pasts = [decoder.past(0, rows[0][:9]), decoder.past(1, rows[1][:9]), decoder.past(2, rows[2][:7])]
    decoder.keep([2, 1])
    yield steps([(2, 5), (1, 7)], 2)
    yield decoder.start([row[:13] for row in rows], [1, 1, 1], pasts), [(0, 12), (1, 12), (2, 12)]


def _centered(logits: Tensor) -> Tensor:
    """A shift of all of a row's logits changes no probability."""
    return logits - logits.mean(-1, keepdim=True)
