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
from workers.decoding import step_kernel
from workers.decoding.cache import SlotCache
from workers.decoding.step import Step, StepAttention
from workers.model import head
from workers.model.attention.softmax import Softmax
from workers.model.cpu_layers import use_cpu_kernels


def error(ours, exact):
    return float((ours.detach().double() - exact.detach()).norm() / exact.detach().norm())


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(
    ("name", "replaced"), [("qwen2", {"Linear", "Qwen2RMSNorm", "Qwen2MLP"}), ("gemma3", {"Linear"})]
)
def test_a_model_keeps_its_outputs_and_gradients(name, replaced, dtype, limit, monkeypatch):
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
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


@pytest.mark.parametrize("chunk", [3, 11])
def test_the_head_in_strips_has_the_plain_gradient_and_computes_a_kept_chunk_once(chunk, monkeypatch):
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 1)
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
    assert step_kernel.step_kernel(size, torch.float32), "this test needs a C compiler with OpenMP"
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


def test_without_a_compiler_there_is_no_kernel_and_the_log_says_so(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with caplog.at_level(logging.INFO):
        assert step_kernel.step_kernel.__wrapped__(16, torch.float32) is None
    assert "With a C compiler" in caplog.text
