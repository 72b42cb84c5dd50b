"""What the compiled kernel is given. `scripts/rehearse_gpu` compiles and runs the kernel itself."""

import numpy as np
import pytest
import torch

from scripts.rehearsal.compiling import compiled_by
from workers.model.attention import flex_tree
from workers.model.attention.softmax import Softmax
from workers.tokens.prefix_tree import build_tree
from workers.tokens.upload import upload

META = torch.device("meta")


def attend(length, heads, kv_heads, trains=False):
    """With the strides that transformers gives."""
    shapes = [(1, length, count, 64) for count in (heads, kv_heads, kv_heads)]
    inputs = [torch.empty(shape, device=META, requires_grad=trains).transpose(1, 2) for shape in shapes]
    with torch.set_grad_enabled(trains):
        output = flex_tree.FlexTreeAttention(build_tree([np.arange(length)]), META).attend(*inputs, Softmax(0.125))
    assert output.shape == inputs[0].shape


@pytest.fixture
def graphs():
    built = []

    def counting(graph, example_inputs):
        built.append(graph)
        names = [node.name.lower() for node in graph.graph.find_nodes(op="placeholder")]
        return lambda *inputs: [inputs[names.index("l_query_")]]

    with compiled_by(counting):
        yield built


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_passes_of_any_size_share_one_graph_with_gradients_and_one_without(graphs, kv_heads):
    for trains in (False, True):
        for length in (1, 100, 128, 300, 384, 1024):
            attend(length, 28, kv_heads, trains)
    assert len(graphs) == 2


def test_there_may_be_more_graphs_than_torch_allows_by_default(graphs):
    default = torch._dynamo.config.recompile_limit
    for heads in range(1, default + 2):
        attend(300, heads, heads)
    assert len(graphs) > default == torch._dynamo.config.recompile_limit


@pytest.mark.parametrize(
    ("head_size", "dtype", "shared_kib", "rows"),
    [
        (128, torch.bfloat16, 99, None),
        (256, torch.bfloat16, 163, None),
        (256, torch.bfloat16, 99, 32),
        (192, torch.bfloat16, 99, 32),
        (128, torch.float32, 99, 32),
        (256, torch.float32, 99, 16),
        (512, torch.bfloat16, 227, 32),
    ],
)
def test_tiles_shrink_only_where_shared_memory_asks_for_it(head_size, dtype, shared_kib, rows):
    options = flex_tree.kernel_options(head_size, dtype, shared_kib * 1024) or {}
    assert options.get("fwd_BLOCK_M") == options.get("bwd_BLOCK_N1") == rows


def test_an_upload_reaches_any_device():
    assert upload([1, 2], META).is_meta
