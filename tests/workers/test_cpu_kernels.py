"""The CPU's kernels against plain code, at sizes that take them."""

import copy
import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tests.support.models import tiny_config
from workers.cluster.devices import products
from workers.decoding import cpu_kernels
from workers.decoding.cache import SlotCache
from workers.decoding.step import Step, StepAttention
from workers.model import head
from workers.model.attention.softmax import Softmax
from workers.model.cpu_layers import use_cpu_kernels


def error(ours, exact):
    return float((ours.detach().double() - exact.detach()).norm() / exact.detach().norm())


@pytest.fixture(params=["torch", "oneDNN"])
def library(request, monkeypatch):
    """Each of those that a CPU may get, whichever this one has."""
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(products, "_onednn_is_quicker", lambda: request.param == "oneDNN" and products.has_onednn())


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(
    ("name", "replaced"), [("qwen2", {"Linear", "Qwen2RMSNorm", "Qwen2MLP"}), ("gemma3", {"Linear"})]
)
def test_a_model_keeps_its_outputs_and_gradients(name, replaced, dtype, limit, monkeypatch):
    monkeypatch.setattr(products, "_ROWS_AT_ONCE", 40)
    torch.manual_seed(0)
    ours = AutoModelForCausalLM.from_config(tiny_config(name)).to(dtype)
    for parameter in ours.parameters():  # A norm's weights start equal, and biases at zero.
        parameter.data += 0.05 * torch.randn_like(parameter)
    exact = copy.deepcopy(ours).double()
    use_cpu_kernels(ours)
    assert {type(module).__name__ for module in ours.modules() if "forward" in vars(module)} == replaced
    tokens, direction = torch.randint(50, (2, 9)), torch.randn(2, 9, ours.config.vocab_size)
    logits = [model(tokens).logits for model in (ours, exact)]
    assert error(*logits) < limit
    for each in logits:
        (each * direction).sum().backward()
    for (name, parameter), other in zip(ours.named_parameters(), exact.parameters(), strict=True):
        assert error(parameter.grad, other.grad) < limit * (10 if "k_proj.bias" in name else 1), name


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("chunk", [3, 11])
def test_the_head_in_strips_has_the_plain_gradient_and_computes_a_kept_chunk_once(chunk, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 30 * chunk)
    monkeypatch.setitem(head.STRIP_LOGITS, "cpu", 60)
    rows = []

    def counting(inputs, weight, bias=None):
        rows.extend(inputs if len(weight) == 30 else ())
        return products.product(inputs, weight, bias)

    monkeypatch.setattr(head, "product", counting)
    torch.manual_seed(0)
    leaves = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in [(11, 6), (30, 6), (30,)]]
    targets, direction = torch.randint(30, (11,)), torch.randn(2, 11)
    log_probs, entropy, *_ = head.OutputHead(weight, bias).log_probs(hidden, targets[:, None], 1.0, with_entropy=True)
    ours = torch.stack([log_probs[:, 0], entropy])
    whole = torch.distributions.Categorical(logits=hidden @ weight.T + bias)
    exact = torch.autograd.grad(torch.stack([whole.log_prob(targets), whole.entropy()]), leaves, direction)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves, direction, retain_graph=True), exact)
    assert len(rows) == 11 + (11 - chunk)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves, direction), exact)  # The kept chunk is spent.


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    prompts=st.lists(st.integers(1, 140), min_size=1, max_size=3),
    lengths=st.lists(st.integers(0, 140), min_size=1, max_size=4),
    width=st.integers(1, 3),
    window=st.none() | st.integers(1, 200),
    cap=st.sampled_from([None, 2.0]),
    has_sinks=st.booleans(),
    size=st.sampled_from([6, 16]),
)
def test_the_step_kernel_attends_as_torch_does(prompts, lengths, width, window, cap, has_sinks, size):
    assert cpu_kernels.attention_kernel(size, torch.float32), "this test needs a C compiler with OpenMP"
    torch.manual_seed(0)
    caches = SlotCache(), SlotCache()
    for cache in caches:
        cache.reserve(4, 143)
        cache.write(0, torch.tensor([0]), torch.tensor([0]), *torch.zeros(2, 1, 2, size))
        cache.whole(0).normal_()
    step = Step(np.arange(len(lengths))[::-1] % len(prompts), np.array(lengths), np.array(prompts), np.array(prompts))
    shape = step.shape._replace(own_width=step.shape.own_width + width - 1)
    inputs = [torch.randn(1, len(lengths) * width, heads, size).transpose(1, 2) for heads in (6, 2, 2)]
    inputs[2] = inputs[2][..., :-2]  # As in latent attention.
    softmax = Softmax(0.7, window, cap, torch.randn(6) + 3 if has_sinks else None)
    ours, theirs = (
        StepAttention(shape, torch.from_numpy(step.indices(shape)), *caches, width, uses).attend(*inputs, softmax)
        for uses in (True, False)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.fixture(scope="module")
def product_kernel():
    """Its C is portable, so any CPU can test it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        return cpu_kernels.product_kernel.__wrapped__(torch.float32)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(tokens=st.integers(0, 40), rows=st.integers(1, 150), depth=st.integers(1, 70), has_bias=st.booleans())
def test_the_product_kernel_is_a_linear_layer(product_kernel, tokens, rows, depth, has_bias):
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(2, depth, tokens).mT, torch.randn(depth, rows).T, torch.randn(rows)
    ours = product_kernel.linear(weight, bias if has_bias else None)(inputs)
    exact = inputs.double() @ weight.double().T + bias * has_bias
    torch.testing.assert_close(ours, exact.float())


def test_the_product_kernel_refuses_inputs_that_it_would_misread(product_kernel):
    linear = product_kernel.linear(torch.ones(16, 8), None)
    for inputs in (torch.ones(2, 7), torch.ones(2, 8, dtype=torch.bfloat16)):
        with pytest.raises(RuntimeError, match="8 features in fp32"):
            linear(inputs)


@pytest.mark.parametrize(("capability", "by_onednn"), [("AVX2", False), ("AVX512", True), ("DEFAULT", False)])
def test_large_products_go_to_onednn_only_with_avx512(capability, by_onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert products._onednn_is_quicker.__wrapped__() == by_onednn


def test_without_a_compiler_there_is_no_kernel_and_the_log_says_so(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with caplog.at_level(logging.WARNING):  # Less does not leave a worker.
        assert cpu_kernels.attention_kernel.__wrapped__(16, torch.float32) is None
    assert "With a C compiler" in caplog.text
