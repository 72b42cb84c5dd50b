"""Replays a decoding step as a CUDA graph, which needs fixed shapes and addresses."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from configs.errors import LockstepError, summarize_with_ending
from workers.decoding.step import StepShape, as_trial

Forward = Callable[[StepShape, Tensor, Tensor], Tensor]  # From tokens and indices to logits.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

_LEAST = StepShape(responses=16, prompts=4, seats=1, own_width=256, prompt_width=64)
_TOLERANCE = 0.02


class CudaCapture:
    """It raises for a model that cannot be captured, as most mixtures of experts cannot."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # cuBLAS keeps a workspace for each stream.

    def __call__(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return _captured(run, self._stream)


def _captured(run: Callable[[], Tensor], stream: torch.cuda.Stream) -> Callable[[], Tensor]:
    """`run` is a trial, which may be repeated: it writes the same keys and values to the same places."""
    mode = torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")  # Here it only raises. In a capture it would spoil the stream.
    try:
        with torch.cuda.stream(stream):
            expected = run()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    own_stream = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = run()
    except RuntimeError as error:
        if torch.cuda.current_stream() == own_stream:  # The capture was ended, so the device is as it was.
            raise
        raise LockstepError(
            "A CUDA graph's capture failed and could not be ended, so this process cannot go on. Set enforce_eager="
            f"true under actor_rollout_ref.rollout, or a judge's rollout. {summarize_with_ending(error)}"
        ) from None

    def replay() -> Tensor:
        graph.replay()
        return logits

    if not (replay() - expected).norm() <= _TOLERANCE * expected.norm():
        raise RuntimeError("A replayed step differs from the step itself.")
    return replay


def _with_room(size: int, least: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ...: few shapes, and at most half as much cache again."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return max(least, -(-size // unit) * unit)


def rounded_for_graphs(needed: StepShape) -> StepShape:
    return StepShape(*map(_with_room, needed, _LEAST))


class ReplayedStep:
    """Keeps one graph, of a shape with room to spare, for as long as the steps fit it and half fill it."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._shape: StepShape | None = None
        self._key: Hashable = None
        self._replay: Callable[[], Tensor] | None = None

    def shape_for(self, needed: StepShape) -> StepShape:
        rounded = rounded_for_graphs(needed)
        if not self._shape or 2 * rounded.responses <= self._shape.responses:
            self._shape = rounded
        self._shape = StepShape(*map(max, self._shape, rounded))
        return self._shape

    def run(self, forward: Forward, shape: StepShape, tokens: Tensor, indices: Tensor, storage: Hashable) -> Tensor:
        """`storage` changes whenever the caches move. The logits last until the next call."""
        if self._replay is None or self._key != (shape, storage):
            self._replay = None  # Frees the old graph first.
            self._key = (shape, storage)
            own_tokens = tokens.new_zeros(shape.responses)
            own_indices = as_trial(indices)
            self._tokens = own_tokens
            self._indices = own_indices
            own_tokens[: len(tokens)] = tokens
            self._replay = self._capture(lambda: forward(shape, own_tokens, own_indices))
        self._tokens[: len(tokens)] = tokens
        self._indices.copy_(indices)
        return self._replay()[: len(tokens)]
