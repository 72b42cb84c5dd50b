"""Compares the output head's log-probs, entropy and gradients with plain code in fp64, on the device."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from workers.checks.verdict import Part, Verdict, judge, kernel_limit, relative_error
from workers.cluster.devices.device import Device
from workers.model.fast_paths import HeadShape
from workers.model.head import OutputHead, chunk_length, fuses_on
from workers.tokens.columns import TokenSets

_WIDTH = 16
_COMPARED_ACTIONS = 6
_MOST_ACTIONS = 2048
_KEPT_TOKENS = 20


def check_head(device: Device, shape: HeadShape, temperature: float) -> list[Verdict]:
    """The compiled form where the device has one, and the plain chunks where it has none or that fails."""

    def verdict_on(part: Part) -> Verdict:
        is_fused = part is Part.FUSED_HEAD
        return judge(part, device, kernel_limit(device.dtype), lambda: _errors(device, shape, temperature, is_fused))

    if not fuses_on(device.torch_device):
        return [verdict_on(Part.CHUNKED_HEAD)]
    fused = verdict_on(Part.FUSED_HEAD)
    if fused.problem:
        return [fused, verdict_on(Part.CHUNKED_HEAD)]
    return [fused]


def _errors(device: Device, shape: HeadShape, temperature: float, is_fused: bool) -> Iterator[float]:
    generator = torch.Generator().manual_seed(0)

    def drawn(*size: int) -> Tensor:
        """Small whole numbers, whose products are exact in bf16 too."""
        return torch.randint(-1, 2, size, generator=generator).to(device.torch_device, device.dtype).requires_grad_()

    filler = _COMPARED_ACTIONS
    if is_fused:  # The compiler tunes its kernels for the first size that it sees, so that is a whole chunk.
        filler = min(chunk_length(device.torch_device, shape.vocabulary), _MOST_ACTIONS)
    actions = filler + _COMPARED_ACTIONS
    compared = torch.tensor([*range(_COMPARED_ACTIONS), *range(filler, actions)], device=device.torch_device)
    hidden = drawn(actions, _WIDTH)
    bias = drawn(shape.vocabulary) if shape.has_bias else None
    head = OutputHead(drawn(shape.vocabulary, _WIDTH), bias, shape.scale, shape.cap, is_fused=is_fused)
    leaves = [each for each in (hidden, head.weight, bias) if each is not None]
    kept_count = min(_KEPT_TOKENS, shape.vocabulary)
    targets = torch.randint(kept_count, (actions, 1), generator=generator).to(device.torch_device)

    # As a reference runs it, as an actor does by default, and with an entropy bonus and top-p replay.
    for with_entropy, with_extras in [(False, False), (True, False), (True, True)]:
        kept = TokenSets.of([range(kept_count)] * actions) if with_extras else None
        log_probs, entropy, *_ = head.log_probs(hidden, targets, temperature, with_entropy, kept)
        logits = _plain_logits(head, hidden[compared]) / temperature
        if with_extras:
            logits = logits[:, :kept_count]
        every = logits.log_softmax(-1)
        exact_log_probs = every.gather(1, targets[compared])
        yield relative_error(log_probs[compared], exact_log_probs)
        if not with_entropy:
            continue
        exact_entropy = -(every.exp() * every).sum(-1)
        yield relative_error(entropy[compared], exact_entropy)
        loss = log_probs[compared].sum()
        exact_loss = exact_log_probs.sum()
        if with_extras:
            loss = loss + entropy[compared].sum()
            exact_loss = exact_loss + exact_entropy.sum()
        yield from map(relative_error, torch.autograd.grad(loss, leaves), torch.autograd.grad(exact_loss, leaves))


def _plain_logits(head: OutputHead, hidden: Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias.double()
    logits = functional.linear(hidden.double(), head.weight.double(), bias) * head.scale
    return logits if head.cap is None else torch.tanh(logits / head.cap) * head.cap
