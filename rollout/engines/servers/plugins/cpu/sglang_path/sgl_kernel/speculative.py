"""What n-gram drafts need on a CPU. SGLang imports this module only when it makes them.

Its own Triton kernels, which it keeps for other hardware, build the tree and verify it, in Triton's interpreter.
"""

from typing import Any

import torch
from sglang.kernels.ops.speculative import cache_locs, spec_tree, target_only_sampling
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.speculative import eagle_utils


def reconstruct_indices_from_tree_mask(*arguments: Any) -> None:
    from sglang.kernels.ops.speculative import reconstruct_tree  # It is what imports this module.

    reconstruct_tree.reconstruct_indices_from_tree_mask_triton(*arguments)


def _note_drafts(backend: Any, batch: Any, original: Any = TorchNativeAttnBackend.init_forward_metadata) -> None:
    original(backend, batch)
    backend.drafts = batch.spec_info if batch.forward_mode.is_target_verify() else None


def _attend(
    backend: Any, *tensors: Any, original: Any = TorchNativeAttnBackend._run_sdpa_forward_extend, **options: Any
) -> None:
    """The CPU's attention knows only chains. A drafted token sees its request's past and its own branch."""
    drafts = backend.drafts
    if drafts is None:
        original(backend, *tensors, **options)
        return
    queries, output, keys, values, slots, requests, lengths = tensors[:7]
    size = drafts.draft_token_num
    window = options["sliding_window_size"]
    masks = drafts.custom_mask.split((size * (lengths + size)).tolist())
    for index, length in enumerate(lengths.tolist()):
        rows = slice(index * size, (index + 1) * size)
        seen = slots[requests[index], : length + size]
        mask = masks[index].view(size, -1)
        if window is not None:
            positions = drafts.positions[rows]
            mask = mask & (positions[:, None] - torch.cat([torch.arange(length), positions]) <= window)
        by_head = [each.to(queries.dtype).transpose(0, 1) for each in (queries[rows], keys[seen], values[seen])]
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            *by_head, mask, scale=options["scaling"], enable_gqa=True
        ).transpose(0, 1)


def _keep_likeliest(probs: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    last = counts.clamp(1, probs.shape[1]).long()[:, None] - 1
    kept = probs * (probs >= probs.sort(descending=True).values.gather(1, last))
    return kept / kept.sum(1, keepdim=True)


def _keep_mass(probs: torch.Tensor, masses: torch.Tensor) -> torch.Tensor:
    ordered = probs.sort(descending=True).values
    return _keep_likeliest(probs, (ordered.cumsum(1) - ordered <= masses[:, None]).sum(1))


TorchNativeAttnBackend.init_forward_metadata = _note_drafts
TorchNativeAttnBackend._run_sdpa_forward_extend = _attend
cache_locs._is_xpu = spec_tree._is_xpu = True  # Intel's GPUs get the Triton kernels.
eagle_utils.tree_speculative_sampling_target_only = target_only_sampling.tree_speculative_sampling_target_only_triton
eagle_utils.top_k_renorm_prob = _keep_likeliest
eagle_utils.top_p_renorm_prob = _keep_mass
