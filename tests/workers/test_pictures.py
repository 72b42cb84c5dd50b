"""Pictures in the prefix tree: what is shared, how often the tower runs, and two-way attention."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask

from tests.support.in_process import build_actor
from tests.support.sessions import config_with
from tests.support.vision import ID, noise, picture_tokens
from workers.checks.architecture import choose_fast_paths
from workers.media.picture import Picture
from workers.media.refs import MediaRef, PictureLayout
from workers.model.attention import flex_tree, sdpa_tree
from workers.model.attention.softmax import Softmax
from workers.model.attention.tiled_tree import TiledTreeAttention
from workers.model.loading import open_language_model
from workers.model.vision import kinds
from workers.tokens.batch import TokenBatch
from workers.tokens.prefix_tree import build_tree

PICTURES = [Picture.of_pixels(noise(seed), 10**6) for seed in range(3)]
PLACEHOLDER = 9


@given(st.lists(st.lists(st.sampled_from([1, 2, *PICTURES]), min_size=1, max_size=5), min_size=1, max_size=6))
def test_sequences_share_exactly_as_far_as_their_words_and_pictures_agree(sequences):
    prompts, media = [], []
    for items in sequences:
        prompts.append([])
        media.append(())
        for item in items:
            start = len(prompts[-1])
            prompts[-1] += [PLACEHOLDER] * 3 if isinstance(item, Picture) else [item]
            if isinstance(item, Picture):
                media[-1] += (MediaRef(item, PictureLayout("", 3), start, start + 3),)
    count = len(sequences)
    batch = TokenBatch.of(prompts, [[5]] * count, [[1]] * count, [0] * count, media)
    prefixes = {tuple(items[:end]) for items in sequences for end in range(1, len(items) + 1)}
    expected = sum(3 if isinstance(prefix[-1], Picture) else 1 for prefix in prefixes)
    for each in (batch, batch.select(np.arange(count)[::-1]), batch.keeping(np.ones(count, bool))):
        assert len(build_tree([each.inputs(index) for index in range(count)]).tokens) == expected
        assert each.order.lengths.sum() - each.order.shared.sum() == expected


def test_the_tower_runs_once_for_each_distinct_picture_and_not_at_all_without_one(device, tiny_vlm):
    config = config_with({"model.path": tiny_vlm("qwen3_vl"), "model.use_images": True})
    shard = build_actor(device, config)
    tokens = picture_tokens(tiny_vlm("qwen3_vl"))
    patches = []
    shard.network.model.model.visual.register_forward_pre_hook(lambda _, inputs: patches.append(len(inputs[0])))
    one = [ID["<|vision_start|>"], *[ID["<|image_pad|>"]] * 6, ID["<|vision_end|>"]]
    rows = [([7, *one], PICTURES[:1])] * 4 + [([8, *one, *one], PICTURES[:2])] * 4
    media = [tokens.locate(*row) for row in rows]
    batch = TokenBatch.of([ids for ids, _ in rows], [[10 + n] for n in range(8)], [[1]] * 8, [0] * 4 + [1] * 4, media)
    shard.forward([batch, TokenBatch.of([[7]], [[8]], [[1]], [0])])
    assert patches == [2 * 24]


def dense_mask(tree, window):
    size = len(tree.tokens)
    visible = torch.zeros(size, size, dtype=torch.bool)
    for path in tree.paths:
        for place, query in enumerate(path):
            for other, key in enumerate(path):
                together = any(query in run and key in run for run in tree.two_way)
                visible[query, key] = (other <= place or together) and place - other < (window or size)
    return visible


@pytest.mark.parametrize("window", [None, 20])
def test_every_kernel_lets_an_image_attend_both_ways(window, monkeypatch):
    """One run crosses a block of flex_attention, and a tile of SDPA."""
    monkeypatch.setattr(sdpa_tree, "QUERY_TILE", 32)
    shared = np.arange(150)
    tree = build_tree([np.append(shared, np.full(size, size)) for size in (40, 90)])
    tree = dataclasses.replace(tree, two_way=(range(3, 9), range(100, 145), range(200, 270)))
    visible = dense_mask(tree, window)
    inputs = [torch.randn(1, 2, 280, 8, generator=torch.Generator().manual_seed(n)).requires_grad_() for n in range(3)]
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, visible, scale=0.5)
    gradients = torch.autograd.grad(expected.square().sum(), inputs)
    for kind in (TiledTreeAttention, sdpa_tree.SdpaTreeAttention):
        output = kind(tree).attend(*inputs, Softmax(0.5, window))
        torch.testing.assert_close(output, expected, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(torch.autograd.grad(output.square().sum(), inputs), gradients, atol=1e-4, rtol=1e-3)
    mask = flex_tree.block_mask(tree, window, torch.device("cpu"))
    by_token = create_mask(mask.mask_mod, 1, 1, 384, 384, "cpu")[0, 0]
    by_block = mask.to_dense()[0, 0].bool().repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert torch.equal((by_token & by_block)[:280, :280], visible)


@pytest.mark.parametrize(
    ("name", "kind", "attribute", "wrong"),
    [
        ("gemma3", kinds.GemmaVision, "attends_both_ways", False),
        ("qwen2_5_vl", kinds.QwenVision, "positions", lambda *_: None),
    ],
)
def test_the_start_up_check_sees_a_family_that_misreads_images(name, kind, attribute, wrong, tiny_vlm, monkeypatch):
    settings = config_with({"model.path": tiny_vlm(name), "model.use_images": True}).actor_rollout_ref.model
    monkeypatch.setattr(kind, attribute, wrong)
    assert "with an image differ" in choose_fast_paths(open_language_model(settings), True, 64, True).why_not
