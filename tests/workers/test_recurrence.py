"""Recurrent layers over a tree, against their definitions a token at a time, and in the engine."""

import dataclasses
import functools
import importlib

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from configs.schema import ModelConfig
from tests.support import plain, tracing
from tests.support.in_process import InProcess, build_actor, start_roles
from tests.support.models import load_plain
from tests.support.objectives import policy_sum
from tests.support.ranks import gradients
from tests.support.sessions import config_with
from workers.checks.architecture import choose_fast_paths
from workers.checks.recurrence import check_recurrence, drawn_scan
from workers.checks.startup import StartupChecks
from workers.checks.verdict import Part
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model import family
from workers.model.fast_paths import ScanShape
from workers.model.loading import open_language_model
from workers.model.recurrence.scans import Convolution, GatedDelta, Mamba2
from workers.model.recurrence.tree import TreeRecurrence
from workers.tokens import padding
from workers.tokens.batch import TokenBatch
from workers.tokens.prefix_tree import build_tree

QWEN = "transformers.models.qwen3_5.modeling_qwen3_5"
NEMOTRON = "transformers.models.nemotron_h.modeling_nemotron_h"
SHAPES = {
    Convolution: ScanShape(QWEN, Convolution.FUNCTION, ((5,),), 4, True, "silu"),
    GatedDelta: ScanShape(QWEN, GatedDelta.FUNCTION, ((2, 4), (2, 4), (2, 3), (2,), (2,))),
    Mamba2: ScanShape(NEMOTRON, Mamba2.FUNCTION, ((2, 3), (2,), (1, 4), (1, 4)), 4),
}
PROMPT = (2, 9, 8, 7, 6, 5)


def convolve(scan, inputs):
    before = functional.pad(inputs, (0, 0, 3, 0))
    return functional.silu(sum(before[tap : tap + len(inputs)] * scan.weight[:, tap] for tap in range(4)) + scan.bias)


def gated_delta(scan, *inputs):
    state, outputs = torch.zeros(2, 4, 3), []
    for query, key, value, log_decay, rate in zip(*inputs, strict=True):
        query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
        state = state * log_decay.exp()[:, None, None]
        error = value - torch.einsum("hkv,hk->hv", state, key)
        state = state + torch.einsum("h,hk,hv->hkv", rate, key, error)
        outputs.append(torch.einsum("hkv,hk->hv", state, query) / 4**0.5)
    return torch.stack(outputs)


def mamba2(scan, *inputs):
    state, outputs = torch.zeros(2, 3, 4), []
    for value, step, [key], [query] in zip(*inputs, strict=True):
        state = state * (step * scan.decay_rates).exp()[:, None, None] + torch.einsum("h,hv,k->hvk", step, value, key)
        outputs.append(state @ query + scan.skips[:, None] * value)
    return torch.stack(outputs)


DEFINITIONS = {Convolution: convolve, GatedDelta: gated_delta, Mamba2: mamba2}


@pytest.mark.parametrize("kind", SHAPES)
def test_each_sequence_of_a_tree_gets_the_outputs_and_gradients_that_it_would_alone(kind, device, monkeypatch):
    monkeypatch.setattr(padding, "SHORT", 2)

    @settings(max_examples=12)
    @given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=6))
    @example([[0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 1, 1], [0, 0], [0, 0], [0, 1], [1, 1, 1]])
    def check(sequences):
        tree = build_tree([np.array(each) for each in sequences])
        scan = drawn_scan(device, SHAPES[kind], len(tree.tokens))
        weights = [each for each in vars(scan).values() if isinstance(each, torch.Tensor)]
        leaves = [each.requires_grad_() for each in (*scan.inputs, *weights)]
        outputs, states = TreeRecurrence(tree.paths, torch.device("cpu"), True).recur_to_ends(scan)
        # Each sequence goes on with the tree's first token, which shows its last state.
        again = dataclasses.replace(scan, inputs=tuple(each[[0] * len(sequences)] for each in scan.inputs))
        alone = [DEFINITIONS[kind](scan, *(each[[*path, 0]] for each in scan.inputs)) for path in tree.paths]
        ours, theirs = outputs[np.concatenate(tree.paths)], torch.cat([each[:-1] for each in alone])
        direction = torch.randn_like(theirs)
        torch.testing.assert_close(
            [ours, again.step(states.detach())[0], *torch.autograd.grad(ours, leaves, direction)],
            [theirs, torch.stack([each[-1] for each in alone]), *torch.autograd.grad(theirs, leaves, direction)],
            atol=1e-4,
            rtol=1e-4,
        )

    check()


def test_a_pass_takes_a_call_for_each_depth_and_not_for_each_node(device, monkeypatch):
    tree = build_tree(
        [np.r_[[group] * 100, [sample] * (30 + sample)] for group in range(4) for sample in range(10, 18)]
    )
    rows, run = [], Convolution.run
    monkeypatch.setattr(Convolution, "run", lambda self, *args: rows.append(len(args[1])) or run(self, *args))
    TreeRecurrence(tree.paths, torch.device("cpu"), True).recur(
        drawn_scan(device, SHAPES[Convolution], len(tree.tokens))
    )
    assert rows == [4, 32]


@pytest.mark.parametrize("trains", [True, False])
def test_sound_scans_pass_their_check_in_bf16_with_room_to_spare(trains, device):
    [verdict] = check_recurrence(dataclasses.replace(device, dtype=torch.bfloat16), list(SHAPES.values()), trains)
    assert 0 < verdict.error < 1e-2, verdict


def fuse_wrongly(patch, name, spoil):
    """As if `transformers` had found a kernel that mishandles the state that it is given."""
    code = importlib.import_module(QWEN)
    sound = getattr(code, name)

    @functools.wraps(sound)
    def kernel(*args, initial_state=None, **options):
        return sound(*args, initial_state=None if initial_state is None else spoil(initial_state), **options)

    patch.setattr(code, name, kernel)


def test_a_kernel_that_gives_a_parents_state_no_gradient_is_replaced(tiny_model, device, monkeypatch):
    config = config_with(
        {"model.path": tiny_model("qwen3_5"), "algorithm.adv_estimator": "grpo", "actor.optim.clip_grad": 1e9}
    )
    build_actor(device, config)  # So that the fault does not become part of the interception, which lasts.
    fuse_wrongly(monkeypatch, GatedDelta.FUNCTION, torch.Tensor.detach)
    roles = start_roles(config, InProcess(device))
    assert [verdict.part for verdict in roles.checks.verdicts if verdict.problem] == [Part.RECURRENT_KERNELS]
    assert roles.actor.fast_paths.packing

    responses, advantages = [[10, 11, 12, 13], [10, 30, 21]], np.linspace(-1, 2, 7)
    batch = TokenBatch.of([PROMPT] * 2, responses, [[1] * 4, [1] * 3], [0, 0])
    batch, objective = policy_sum(batch, config.actor_rollout_ref.actor, advantages)
    roles.actor.shards.shard.update([batch], objective, 0.0)
    model, padded = load_plain(tiny_model("qwen3_5")), plain.Padded.of([PROMPT] * 2, responses)
    (-plain.log_probs_and_entropy(model, padded)[0][padded.mask > 0] * torch.tensor(advantages)).sum().backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    plain.assert_tensors_agree(gradients(roles.actor.shards.shard), expected)


def test_a_scan_that_the_tree_does_not_get_to_see_means_the_plain_path(tiny_model, monkeypatch):
    monkeypatch.setattr(family.Lfm2, "scans", (Convolution, GatedDelta))
    opened = open_language_model(ModelConfig(str(tiny_model("lfm2"))))
    assert "has no torch_chunk_gated_delta_rule" in choose_fast_paths(opened, True, 64).why_not


@pytest.fixture
def engine(tiny_model, device):
    config = config_with({"model.path": tiny_model("qwen3_5")})
    replicas = InProcess(device).host(
        "engine", ActorReplica, build_actor(device, config), config.actor_rollout_ref.rollout
    )
    replicas.shard.load_weights()
    tracing.decode_as_on_cuda(replicas.shard)
    return replicas


def reply_of(replica, folder, request):
    future = replica.submit(request)
    replica.serve()
    reply = future.result(0)
    padded = plain.Padded.of([request.prompt_ids], [reply.token_ids])
    expected = plain.log_probs_and_entropy(load_plain(folder), padded)[0][padded.mask > 0].detach()
    np.testing.assert_allclose(reply.log_probs, expected, atol=1e-4)
    return reply.token_ids


def test_a_step_kernel_that_forgets_its_state_is_replaced(engine, tiny_model, device, monkeypatch):
    fuse_wrongly(monkeypatch, "torch_recurrent_gated_delta_rule", torch.zeros_like)
    checks = StartupChecks()
    checks.of_decoders(InProcess(device), engine)
    assert [verdict.part for verdict in checks.verdicts if verdict.problem] == [Part.RECURRENT_KERNELS]
    assert checks.verdicts[-1].part is Part.GRAPHS
    reply_of(engine.shard, tiny_model("qwen3_5"), Request(PROMPT, Sampling(), 12, 0))


def test_a_sessions_state_is_kept_between_turns_and_never_cut_back(engine, tiny_model):
    replica, folder, tokens_read = engine.shard, tiny_model("qwen3_5"), []
    free = reply_of(replica, folder, Request(PROMPT, Sampling(), 3, 0))
    replica.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens_read.append(ids[0].numel()))

    def turn(prompt, stop_ids=()):
        tokens_read.clear()
        reply = reply_of(replica, folder, Request(prompt, Sampling(stop_ids=stop_ids), 9, 0, session="s"))
        return (*prompt, *reply, 7, 7), tokens_read[0]

    second, _ = turn(PROMPT, stop_ids=(free[-1],))  # It ends where a burst would not.
    third, read = turn(second)
    assert read == 3  # The last sampled token, and the two that were added.
    edited = (*third[:-5], 5, 6, 5, 6, 5, 6)
    assert turn(edited)[1] == len(edited)
