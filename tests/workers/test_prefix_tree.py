import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention

from tests.support.trees import tree_size
from workers.model.attention import blocks, flex_tree, sdpa_tree, tiled_tree
from workers.model.attention.blocks import attend_block, attend_block_by_products, bias_of
from workers.model.attention.softmax import Softmax
from workers.tokens.prefix_tree import build_tree

# Few distinct tokens, so that prefixes, duplicates and whole-sequence overlaps are common.
sequence_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12), min_size=1, max_size=8)
windows = st.none() | st.integers(1, 6)
variants = st.sets(st.sampled_from(["cap", "sinks", "narrow values"]))


def tree_of(sequences):
    return build_tree([np.array(sequence, np.int32) for sequence in sequences])


def dense_mask(tree, window):
    """Who sees whom, from the sequences' own paths."""
    visible = torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for path in tree.paths:
        for position, token in enumerate(path):
            visible[token, path[max(0, position + 1 - (window or len(path))) : position + 1]] = True
    return visible


def attention_inputs(tree, size=8, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(1, heads, len(tree.tokens), size, device=device, requires_grad=True) for heads in (4, 2, 2)]


def dense_attention(query, key, value, visible, cap, sinks):
    scores = query @ key.repeat_interleave(2, 1).mT * 0.4
    scores = (scores / cap).tanh() * cap if cap else scores
    weights = scores.exp() * visible.to(query.device)
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights / total @ value.repeat_interleave(2, 1)


def with_dense(attention, tree, window, inputs, variant):
    """Both outputs, and what they have gradients for."""
    query, key, value = inputs
    value = value[..., : value.shape[3] // 2] if "narrow values" in variant else value
    cap = 0.7 if "cap" in variant else None
    sinks = torch.tensor([3.0, -1, 0, 1], device=query.device, requires_grad=True) if "sinks" in variant else None
    ours = attention.attend(query, key, value, Softmax(0.4, window, cap, sinks))
    theirs = dense_attention(query, key, value, dense_mask(tree, window), cap, sinks)
    return ours, theirs, inputs if sinks is None else [*inputs, sinks]


def assert_equals_dense(attention, tree, window, inputs, variant=(), tolerance=1e-4):
    ours, theirs, inputs = with_dense(attention, tree, window, inputs, variant)
    direction = torch.randn_like(theirs)
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, inputs, direction)],
        [theirs, *torch.autograd.grad(theirs, inputs, direction)],
        atol=tolerance,
        rtol=tolerance,
    )


def long_tree(seed):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(50, size=rng.integers(1, 420)) for _ in range(2)]
    return tree_of([[*prompt, *rng.integers(50, size=rng.integers(300))] for prompt in prompts for _ in range(3)])


@given(sequence_lists)
def test_each_distinct_prefix_is_packed_once_at_its_true_position(sequences):
    tree = tree_of(sequences)
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    assert len(tree.tokens) == len(prefixes) == tree_size([np.array(sequence) for sequence in sequences])
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))


@given(sequence_lists, windows, variants)
def test_tiled_attention_and_its_gradients_equal_dense_attention(sequences, window, variant):
    tree = tree_of(sequences)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_tree, "WINDOW_TILE", 3)
        patch.setattr(tiled_tree, "CAPPED_TILE", 4)
        assert_equals_dense(tiled_tree.TiledTreeAttention(tree), tree, window, attention_inputs(tree), variant)


@given(sequence_lists, windows, variants)
def test_sdpa_per_node_and_its_gradients_equal_dense_attention(sequences, window, variant):
    tree = tree_of(sequences)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdpa_tree, "QUERY_TILE", 3)
        patch.setattr(blocks, "_QUERIES_AT_ONCE", 2)
        assert_equals_dense(sdpa_tree.SdpaTreeAttention(tree), tree, window, attention_inputs(tree), variant)


def test_sdpa_per_node_keeps_nothing_per_node_for_the_backward_pass():
    tree = tree_of([[*range(200), 1000 + response] for response in range(50)])
    inputs, kept = attention_inputs(tree), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.setdefault(each.data_ptr(), each), lambda x: x):
        sdpa_tree.SdpaTreeAttention(tree).attend(*inputs, Softmax(0.4))
    assert sum(each.nbytes for each in kept.values()) == sum(each.nbytes for each in inputs)


@pytest.mark.parametrize("window", [None, 300])
def test_tiled_attention_holds_past_the_kernels_own_block_size(window):
    tree = tree_of([[*range(700), *range(start, start + 400)] for start in (1000, 2000)])
    assert_equals_dense(tiled_tree.TiledTreeAttention(tree), tree, window, attention_inputs(tree))


@pytest.mark.parametrize("window", [None, 40, 300])
@pytest.mark.parametrize("seed", range(3))
def test_the_cuda_block_mask_shows_exactly_the_ancestors(seed, window):
    tree = long_tree(seed)
    mask, size = flex_tree.block_mask(tree, window, torch.device("cpu")), len(tree.tokens)
    index = torch.arange(mask.seq_lengths[0])

    def tokens_of(counts, indices):
        shown = torch.zeros(indices.shape[2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            shown[row, indices[0, 0, row, :count].long()] = True
        return shown.repeat_interleave(flex_tree.BLOCK, 0).repeat_interleave(flex_tree.BLOCK, 1)

    # As the kernel reads it: full blocks unmasked, partial ones through the mask function, the rest skipped.
    partial = tokens_of(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(0, 0, index[:, None], index)
    shown = tokens_of(mask.full_kv_num_blocks, mask.full_kv_indices) | partial
    assert torch.equal(shown[:size, :size], dense_mask(tree, window))
    assert not shown[:size, size:].any() and shown.any(1).all()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("variant", [(), ("cap", "sinks", "narrow values")])
def test_the_cuda_layout_gives_dense_attention_through_the_uncompiled_kernel(variant, monkeypatch):
    monkeypatch.setattr(flex_tree, "_kernel", lambda: flex_attention)
    tree = long_tree(0)
    with torch.no_grad():
        attention = flex_tree.FlexTreeAttention(tree, torch.device("cpu"))
        ours, theirs, _ = with_dense(attention, tree, 200, [each.detach() for each in attention_inputs(tree)], variant)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 200])
def test_the_cuda_layout_equals_dense_attention_on_a_gpu(window):
    for seed, variant in enumerate([(), (), ("cap", "sinks", "narrow values")]):
        tree = long_tree(seed)
        attention = flex_tree.FlexTreeAttention(tree, torch.device("cuda"))
        assert_equals_dense(attention, tree, window, attention_inputs(tree, 64, "cuda"), variant, tolerance=1e-2)


def test_the_gpus_decoding_attention_equals_the_cpus():
    query, key, value = torch.randn(3, 2, 4, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 8)
    bias = bias_of(torch.arange(7) < torch.tensor([7, 1, 4])[:, None, None, None], torch.float32)
    arguments = (query, key, value, Softmax(0.4), bias)
    torch.testing.assert_close(attend_block_by_products(*arguments), attend_block(*arguments))
