"""Runs each CUDA branch on CPU tensors in bf16, with activations as large as a real model's, against fp64.

The tree attention kernels get the same inputs in `interpreter.py`.
"""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.cuda_stand_ins import OffTheCpu, decoding_by_products, recorded_graphs
from scripts.rehearsal.dense import (
    CAPPED,
    KEY_OFFSET,
    OFFSET_CHANNELS,
    QUERY_OFFSET,
    USUAL,
    WITH_SINKS,
    Variant,
    against_dense,
    attention_inputs,
    branching_tree,
    exact_attention,
)
from scripts.rehearsal.findings import Finding, within
from scripts.rehearsal.ppo import FAST_PATHS
from workers.checks.verdict import relative_error
from workers.decoding.cache import SlotCache
from workers.decoding.graphs import CudaCapture
from workers.decoding.noise import noise_by_numpy, noise_by_torch
from workers.decoding.requests import Sampling
from workers.decoding.sampler import sample
from workers.decoding.shared import SharedPromptDecoder
from workers.decoding.step import Step, StepAttention
from workers.model import head
from workers.model.attention.blocks import widened
from workers.model.attention.interface import PACKED_ATTENTION, using_attention
from workers.model.attention.sdpa_tree import SdpaTreeAttention
from workers.tokens.columns import TokenSets
from workers.tokens.prefix_tree import build_tree

_VOCABULARY, _HEAD_SIZE = 152064, 128
_CPU = torch.device("cpu")


def rehearse(quick: bool) -> Iterator[Finding]:
    tree = branching_tree()
    for window in (None, 100):
        yield decoding_attention(window)
    variants = [CAPPED, WITH_SINKS, Variant(value_size=64)]
    for variant in variants:
        yield decoding_attention(100, variant)
    per_node = SdpaTreeAttention(tree)
    for variant in [USUAL, *variants]:
        yield from against_dense("SDPA per node", per_node, tree, 280, _HEAD_SIZE, torch.bfloat16, variant)
    # Inductor fuses for the CPU as it does for a GPU. That takes a C++ compiler, and most of a minute.
    with compiled_by("eager" if quick else "inductor"):
        yield from fused_head(cap=None, keeps_sets=False)
        yield from fused_head(cap=30.0, keeps_sets=True)
    yield from sampler()
    yield sampling_noise()
    yield from map(replayed_steps, (False, True))


def decoding_attention(window: int | None, variant: Variant = USUAL) -> Finding:
    """One step of three responses, of which two share a prompt."""
    prompt_lengths, prompt_slots, own_lengths = np.array([300, 40]), np.array([0, 1, 0]), np.array([150, 0, 20])
    tree = build_tree([np.r_[0:300, 1000:1151], np.r_[2000:2041], np.r_[0:300, 3000:3021]])
    query, key, value = attention_inputs(len(tree.tokens), _HEAD_SIZE, torch.bfloat16, variant)
    softmax = variant.softmax(query, window)
    prompts, responses = SlotCache(), SlotCache()
    for cache in (prompts, responses):
        cache.reserve(3, 300)

    def store(cache: SlotCache, slot: int, tokens: np.ndarray) -> None:
        keys, values = (each[0, :, tokens].transpose(0, 1) for each in (key, widened(value, key)))
        cache.write(0, torch.full((len(tokens),), slot), torch.arange(len(tokens)), keys, values)

    for sequence, (slot, path) in enumerate(zip(prompt_slots, tree.paths, strict=True)):
        store(prompts, slot, path[: prompt_lengths[slot]])
        store(responses, sequence, path[prompt_lengths[slot] : -1])
    step = Step(prompt_slots, own_lengths, prompt_lengths, prompt_lengths)
    attention = StepAttention(step.shape, torch.from_numpy(step.indices(step.shape)), prompts, responses)
    newest = [int(path[-1]) for path in tree.paths]
    with decoding_by_products():
        ours = attention.attend(query[:, :, newest], key[:, :, newest], value[:, :, newest], softmax)
    exact = exact_attention(tree, softmax, query, key, value)[:, :, newest]
    return within(f"decoding attention, window {window}{variant}", relative_error(ours, exact), 0.01)


def fused_head(cap: float | None, keeps_sets: bool) -> Iterator[Finding]:
    """Logits reach about 40. The inputs are such that their products are exact in bf16: any model rounds those."""
    torch.manual_seed(0)
    actions = 13
    width = 16
    temperature = 0.7
    hidden = torch.randint(-3, 4, (actions, width)).bfloat16().requires_grad_()
    weight = (torch.randint(-4, 5, (_VOCABULARY, width)) / 2).bfloat16().requires_grad_()
    exact_inputs = [each.detach().double().requires_grad_() for each in (hidden, weight)]
    logits = functional.linear(*exact_inputs)
    logits = (logits if cap is None else torch.tanh(logits / cap) * cap) / temperature
    likeliest = logits.topk(20).indices
    if keeps_sets:
        logits = torch.full_like(logits, -1e4).scatter(1, likeliest, logits.gather(1, likeliest))
    targets = likeliest[torch.arange(actions), torch.arange(actions)]
    distribution = torch.distributions.Categorical(logits=logits)
    exact = torch.stack([distribution.log_prob(targets), distribution.entropy()])

    kept = TokenSets.of(likeliest.tolist()) if keeps_sets else None
    direction = torch.randn(2, actions)
    with patch.dict(head.CHUNK_LOGITS, cpu=5 * _VOCABULARY):
        fused = head.OutputHead(weight, None, cap=cap, is_fused=True)
        log_probs, entropy, *_ = fused.log_probs(hidden, targets[:, None], temperature, True, kept)
        ours = torch.stack([log_probs[:, 0], entropy])
        gradients = torch.autograd.grad(ours, [hidden, weight], direction)
    exact_gradients = torch.autograd.grad(exact, exact_inputs, direction.double())
    subject = f"fused head, cap {cap}, {'kept sets' if keeps_sets else 'all tokens'}"
    yield within(f"{subject}, log-probs and entropy", relative_error(ours, exact), 1e-4)
    for name, gradient, exact_gradient in zip(("input", "weight"), gradients, exact_gradients, strict=True):
        yield within(f"{subject}, {name}'s gradient", relative_error(gradient, exact_gradient), 0.02)


def sampling_noise() -> Finding:
    keys = np.random.default_rng(1).integers(2**64, size=256, dtype=np.uint64)
    differing = int((noise_by_torch(keys, 850, torch.device("cpu")).numpy() != noise_by_numpy(keys, 850)).sum())
    return Finding("the device's sampling noise", f"{differing} of {256 * 850:,} differ from the host's", differing > 0)


def sampler() -> Iterator[Finding]:
    """Top-p by a full sort, on logits that bf16 has left with many ties, from sharp distributions to flat ones."""
    torch.manual_seed(0)
    actions = 8
    sampling = Sampling(temperature=0.7, top_p=0.9)
    logits = (torch.randn(actions, _VOCABULARY) * torch.linspace(1, 5, actions)[:, None] + 15).bfloat16().float()
    draws = sample(logits.as_subclass(OffTheCpu), sampling, range(actions), range(actions))

    scaled = logits.double() / sampling.temperature
    ordered = scaled.sort(descending=True).values
    last_kept = (ordered.softmax(-1).cumsum(-1) < sampling.top_p).sum(-1, keepdim=True)
    exact = scaled.masked_fill(scaled < ordered.gather(1, last_kept), -torch.inf).log_softmax(-1)
    wrongly_kept = int((draws.logits.isfinite() != exact.isfinite()).sum())
    yield Finding("sampler, kept tokens", f"{wrongly_kept} differ of {int(exact.isfinite().sum()):,}", wrongly_kept > 0)
    yield within("sampler, log-probs", relative_error(draws.log_probs, exact[range(actions), draws.tokens]), 1e-4)


@torch.no_grad()
def replayed_steps(has_offsets: bool) -> Finding:
    """With offsets, a model in bf16 is far from fp64 already when it has rounded its keys, so it is its own measure."""
    model = _small_model(has_offsets)
    tokens = torch.randint(model.config.vocab_size, (3, 32))
    tokens[1, :20] = tokens[0, :20]
    with decoding_by_products(), recorded_graphs():
        ours = _decoded(model, tokens)
    with using_attention(model, "sdpa"):
        theirs = (model if has_offsets else model.double())(tokens).logits[:, 20:]
    subject = "with offsets, against the model's own forward" if has_offsets else "against the model in fp64"
    return within(f"replayed steps, {subject}", relative_error(ours, theirs.double()), 0.03)


def _small_model(has_offsets: bool) -> PreTrainedModel:
    torch.manual_seed(0)
    widths = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape = transformers.AutoConfig.for_model(
        "qwen2", vocab_size=500, num_hidden_layers=2, initializer_range=0.05, rope_theta=1e6, **widths
    )
    model = transformers.AutoModelForCausalLM.from_config(
        shape, attn_implementation=PACKED_ATTENTION, dtype=torch.bfloat16
    )
    if has_offsets:  # In the first layer, as in Qwen2, and on the channels that RoPE turns least.
        attention = model.model.layers[0].self_attn
        attention.q_proj.bias.view(-1, _HEAD_SIZE)[:, -OFFSET_CHANNELS:] = QUERY_OFFSET
        attention.k_proj.bias.view(-1, _HEAD_SIZE)[:, -OFFSET_CHANNELS:] = KEY_OFFSET
    return model.eval()


def _decoded(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The logits after each token from the 21st on. Halfway, the responses change their slots."""
    decoder = SharedPromptDecoder(model, _CPU, FAST_PATHS, CudaCapture())
    decoder.start([tokens[0, :20].tolist(), tokens[2, :20].tolist()], [2, 1], [None, None])
    logits = [decoder.advance(tokens[:, position]).clone() for position in range(20, 26)]
    decoder.keep([2, 1, 0])
    logits += [decoder.advance(tokens[:, position].flip(0)).flip(0) for position in range(26, 32)]
    return torch.stack(logits, dim=1)
