"""Draws tokens by Gumbel-max, with noise that depends only on the request's seed and the token's position.

A draw changes only if rounding noise exceeds the gap between the two best candidates, so different batches and
layouts sample the same tokens. The draw has two levels, first a block of the vocabulary and then a token in it. That
is the same distribution, for a few hundred noise values instead of one per token of the vocabulary.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workers.decoding.noise import gumbel_noise
from workers.decoding.requests import Sampling
from workers.tokens.arrays import Ints
from workers.tokens.upload import upload

_BLOCK = 256
_LIKELY_NUCLEUS = 1024


class Draws(NamedTuple):
    tokens: Tensor
    log_probs: Tensor
    logits: Tensor  # Those that were drawn from: -inf outside the kept tokens.

    def kept_sets(self) -> list[Ints]:
        kept = self.logits.isfinite()
        return np.split(kept.nonzero()[:, 1].int().cpu().numpy(), kept.sum(1).cumsum(0)[:-1].tolist())


def penalize_repeats(logits: Tensor, seen: Sequence[int], penalty: float) -> None:
    """In place, on one response's logits."""
    index = upload(seen, logits.device)
    of_seen = logits[index]
    logits[index] = torch.where(of_seen > 0, of_seen / penalty, of_seen * penalty)


def sample(
    logits: Tensor, sampling: Sampling, seeds: Sequence[int], positions: Sequence[int], device_noise: bool = True
) -> Draws:
    """A token for each response, from fp32 logits."""
    if sampling.banned_ids:
        logits = logits.index_fill(1, upload(sampling.banned_ids, logits.device), -math.inf)
    if sampling.temperature == 0:
        log_probs, tokens = logits.log_softmax(-1).max(-1)
        return Draws(tokens, log_probs, logits)
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[1]:
        logits = _keep_from(logits, logits.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        logits = _keep_from(logits, _nucleus_floor(logits, sampling.top_p))
    probabilities = logits.softmax(-1)
    spare = -logits.shape[1] % _BLOCK
    if spare:
        probabilities = functional.pad(probabilities, (0, spare))
    blocks = probabilities.view(len(logits), -1, _BLOCK)
    noise = gumbel_noise(seeds, positions, _BLOCK + blocks.shape[1], logits.device, device_noise)
    block = (blocks.sum(-1).log() + noise[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(logits), device=logits.device), block].log()
    offset = (inside + noise[:, :_BLOCK]).argmax(-1)
    return Draws(block * _BLOCK + offset, inside.gather(1, offset[:, None])[:, 0], logits)


def _keep_from(logits: Tensor, floor: Tensor) -> Tensor:
    return logits.masked_fill(logits < floor, -math.inf)


def _nucleus_floor(logits: Tensor, top_p: float) -> Tensor:
    """The lowest logit of the smallest set of likeliest tokens whose probability reaches top_p."""
    normalizer = logits.logsumexp(-1, keepdim=True)
    # A full sort is rarely needed. On a GPU it is quick, and finding that out would make the host wait.
    count = min(logits.shape[1], _LIKELY_NUCLEUS) if logits.is_cpu else logits.shape[1]
    best, mass = _likeliest(logits, normalizer, count)
    if count < logits.shape[1] and not bool((mass[:, -1] >= top_p).all()):
        best, mass = _likeliest(logits, normalizer, logits.shape[1])
    return best.gather(1, (mass < top_p).sum(-1, keepdim=True).clamp(max=best.shape[1] - 1))


def _likeliest(logits: Tensor, normalizer: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest logits in order, and the running sum of their probabilities."""
    best = logits.topk(count).values
    return best, (best - normalizer).exp().cumsum(-1)
