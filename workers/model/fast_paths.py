"""Which shortcuts a model may take, and the sizes at which their kernels will run."""

from dataclasses import dataclass
from typing import NamedTuple

# In a padded pass whose memory grows faster than usual: with eager attention, or with logits for every token.
COSTLY_PASS_TOKENS = 4096


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    has_window: bool
    value_size: int = 0  # If it is less than `head_size`.
    has_cap: bool = False
    has_sinks: bool = False


class ScanShape(NamedTuple):
    file: str  # The module of `transformers` that has the function.
    function: str
    inputs: tuple[tuple[int, ...], ...]  # The shape of each, for one token.
    span: int = 0  # A convolution's taps, or the tokens of a chunk.
    has_bias: bool = False
    activation: str | None = None


class HeadShape(NamedTuple):
    vocabulary: int
    has_bias: bool
    scale: float
    cap: float | None


@dataclass(frozen=True)
class FastPaths:
    """Without `packing`, the model runs its own forward. Without `chunked_head`, there is no packing either."""

    packing: bool
    chunked_head: bool
    why_not: str = ""
    pads_passes: bool = False  # Whether its own forward takes padded batches, and not one sequence at a time.
    pads_decoding: bool = False
    sharing: bool = True
    tree_kernel: bool = True  # If false, a tree's attention is SDPA per node.
    attention_in_c: bool = True  # If false, a CPU's decoding steps attend by torch's kernels, as a GPU's do.
    products_in_c: bool = True  # If false, they multiply by oneDNN.
    fused_head: bool = True  # If false, the head's chunks are not compiled.
    fused_scans: bool = True  # If false, recurrent layers run transformers' torch code on any device.
    compiled_layers: bool = False  # In training, and in the passes of a frozen role.
    device_noise: bool = True  # If false, the sampler's noise is made on the host.
    pinned_offload: bool = True  # If false, offloading waits for each copy, in pageable memory.
    own_attention: str | None = None  # What the model uses when it does not pack, by its name in transformers.
    attention_shapes: tuple[AttentionShape, ...] = ()
    scan_shapes: tuple[ScanShape, ...] = ()
    head_shape: HeadShape | None = None

    @property
    def has_costly_passes(self) -> bool:
        return not self.packing and (self.own_attention == "eager" or not self.chunked_head)

    @property
    def plain_batches(self) -> str:
        """In words."""
        return "in padded batches" if self.pads_passes else "one sequence at a time"
