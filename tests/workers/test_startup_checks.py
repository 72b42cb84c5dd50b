"""Each fast part is checked on the device, and a fault in one costs speed and never the update."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.exc import BackendCompilerFailed

from configs.errors import LockstepError
from scripts.rehearsal.cuda_stand_ins import recorded_graphs
from tests.support import plain, tracing
from tests.support.command import read_metrics, read_tensors, run_command, toy_settings
from tests.support.in_process import InProcess, build_actor, start_roles
from tests.support.models import load_plain
from tests.support.objectives import policy_sum
from tests.support.ranks import gradients
from tests.support.sessions import config_with
from workers.checks import attention as attention_check
from workers.checks import cpu_kernels as cpu_kernels_check
from workers.checks import head as head_check
from workers.checks.startup import StartupChecks
from workers.checks.verdict import Part
from workers.cluster.devices import products
from workers.cluster.faults import fault_in
from workers.decoding import cpu_kernels, prepacked, step
from workers.decoding.graphs import CudaCapture
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model import head, networks
from workers.model.attention import blocks, sdpa_tree, tiled_tree
from workers.model.fast_paths import AttentionShape, HeadShape
from workers.tokens.batch import TokenBatch
from workers.training.shard import ModelShard

PROMPTS, RESPONSES = [[2, 9, 8, 7, 6, 5, 11, 12]] * 2, [[10, 11, 12, 13, 1], [10, 30, 21]]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, [[1] * 5, [1] * 3], [0, 0])
ADVANTAGES = np.linspace(-1, 2, 8)
COMPILE_ERROR = "CompilationError: at 9:4:\nacc = tl.zeros([M, N], dtype=tl.float32)\nM must be a power of 2"


def fail_to_compile(*args, **kwargs):
    raise RuntimeError(COMPILE_ERROR)


class TwiceTheGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def spoil_attention(patch, attention, spoil_key):
    sound = attention.attend
    patch.setattr(attention, "attend", lambda self, query, key, *rest: sound(self, query, spoil_key(key), *rest))


def compile_head_as(patch, compiler):
    for module in (head_check, networks):
        patch.setattr(module, "fuses_on", lambda device: True)
    patch.setattr(head, "_compiled", lambda function, **options: compiler(function))


def with_wrong_gradient(function):
    return (lambda *args: 1.1 * function(*args)) if function.__name__ == "_chunk_gradient" else function


FAULTS = {
    "none": (lambda patch: None, []),
    "tree attention does not compile": (
        lambda patch: patch.setattr(tiled_tree.TiledTreeAttention, "attend", fail_to_compile),
        [Part.TREE_KERNEL],
    ),
    "tree attention gives NaN": (
        lambda patch: spoil_attention(patch, tiled_tree.TiledTreeAttention, lambda key: key * torch.nan),
        [Part.TREE_KERNEL],
    ),
    "only tree attention's gradient is wrong": (
        lambda patch: spoil_attention(patch, tiled_tree.TiledTreeAttention, TwiceTheGradient.apply),
        [Part.TREE_KERNEL],
    ),
    "its fall-back is wrong too": (
        lambda patch: [
            spoil_attention(patch, attention, TwiceTheGradient.apply)
            for attention in (tiled_tree.TiledTreeAttention, sdpa_tree.SdpaTreeAttention)
        ],
        [Part.TREE_KERNEL, Part.SDPA_PER_NODE],
    ),
    "the fused head does not compile": (
        lambda patch: compile_head_as(patch, lambda function: fail_to_compile),
        [Part.FUSED_HEAD],
    ),
    "the fused head's gradient is wrong": (
        lambda patch: compile_head_as(patch, with_wrong_gradient),
        [Part.FUSED_HEAD],
    ),
    "the head's chunks are wrong": (
        lambda patch: patch.setattr(head, "_chunk_gradient", with_wrong_gradient(head._chunk_gradient)),
        [Part.CHUNKED_HEAD],
    ),
}


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_part_is_named_once_and_the_update_stays_exact(fault, tiny_model, device, monkeypatch, caplog):
    inject, failing = FAULTS[fault]
    inject(monkeypatch)
    settings = {"model.path": tiny_model("gemma3"), "actor.optim.clip_grad": 1e9, "algorithm.use_kl_in_reward": True}
    config = config_with(settings)
    roles = start_roles(config, InProcess(device))

    assert [verdict.part for verdict in roles.checks.verdicts if verdict.problem] == failing
    lines = warnings_of(caplog)
    assert len(lines) == len(failing)  # Actor, reference and critic share the verdict.
    for part, line in zip(failing, lines, strict=True):
        assert f"check of {part.title} on CPU" in line and f"goes on with {part.fall_back}." in line
        assert ("M must be a power of 2" if "compile" in fault else "differs from plain code") in line
        assert "\n" not in line
    shares = not {Part.SDPA_PER_NODE, Part.CHUNKED_HEAD} & set(failing)
    assert roles.actor.fast_paths.packing == roles.reference.fast_paths.packing == shares

    actor = roles.actor.shards.shard
    batch, objective = policy_sum(BATCH, config.actor_rollout_ref.actor, ADVANTAGES)
    parts = [np.arange(2)] if shares else np.arange(2)[:, None]
    actor.update([batch.select(part) for part in parts], objective, 0.0)
    model, padded = load_plain(tiny_model("gemma3")), plain.Padded.of(PROMPTS, RESPONSES)
    (-plain.log_probs_and_entropy(model, padded)[0][padded.mask > 0] * torch.tensor(ADVANTAGES)).sum().backward()
    plain.assert_tensors_agree(gradients(actor), {name: each.grad for name, each in model.named_parameters()})


def test_each_kind_of_device_is_checked_once_and_one_that_fails_decides_for_all(tiny_model, device, monkeypatch):
    pool, calls = InProcess(device), []
    pool.first_rank_by_kind = {"sound": 0, "faulty": 4}

    def call_on(rank, function, *args):
        calls.append((rank, function.__name__))
        with monkeypatch.context() as patch:
            if rank == 4:
                patch.setattr(tiled_tree.TiledTreeAttention, "attend", fail_to_compile)
            return function(device, *args)

    pool.devices.call_on = call_on
    config = config_with({"model.path": tiny_model(), "algorithm.adv_estimator": "grpo", "actor.use_kl_loss": True})
    roles = start_roles(config, pool)
    kernels = [(rank, name) for name in ("check_tree_attention", "check_head") for rank in (0, 4)]
    assert calls == [(0, "_check_architecture"), *kernels]
    assert not roles.actor.fast_paths.tree_kernel and not roles.reference.fast_paths.tree_kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_kernels_pass_with_room_to_spare(dtype, device, monkeypatch):
    device = dataclasses.replace(device, dtype=dtype)
    shapes = [AttentionShape(4, 2, 64, False), AttentionShape(2, 2, 128, True)]
    shapes += [AttentionShape(4, 2, 48, True, value_size=32, has_cap=True, has_sinks=True)]
    verdicts = attention_check.check_tree_attention(device, shapes)
    monkeypatch.setattr(tiled_tree.TiledTreeAttention, "attend", fail_to_compile)
    verdicts += attention_check.check_tree_attention(device, shapes)[1:]
    for shape in (HeadShape(5000, False, 1.0, None), HeadShape(10, True, 0.5, 3.0)):
        verdicts += head_check.check_head(device, shape, 0.7)
    assert [each.part for each in verdicts] == [Part.TREE_KERNEL, Part.SDPA_PER_NODE, *[Part.CHUNKED_HEAD] * 2]
    assert all(0 < each.error < (1e-4 if dtype == torch.float32 else 1e-2) for each in verdicts), verdicts


@pytest.mark.parametrize("lost", ["cap", "sinks"])
def test_the_check_sees_a_kernel_that_loses_a_cap_or_sinks_even_in_bf16(lost, device, monkeypatch):
    sound = tiled_tree.TiledTreeAttention.attend

    def forgetful(self, query, key, value, softmax):
        return sound(self, query, key, value, dataclasses.replace(softmax, **{lost: None}))

    monkeypatch.setattr(tiled_tree.TiledTreeAttention, "attend", forgetful)
    shape = AttentionShape(2, 1, 16, False, has_cap=lost == "cap", has_sinks=lost == "sinks")
    kernel, per_node = attention_check.check_tree_attention(
        dataclasses.replace(device, dtype=torch.bfloat16), [shape], False
    )
    assert "differs from plain code" in kernel.problem and not per_node.problem


def rounding_its_scores(query, key, value, softmax, bias):
    scores = (query @ key.mT).float() * softmax.scale + bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def test_the_gpus_decoding_attention_keeps_its_scores_in_fp32(device, monkeypatch):
    """With offsets like those of Qwen2's biases. On a CPU, a plain product stands in for the one of cuBLAS."""
    device, shapes = dataclasses.replace(device, dtype=torch.bfloat16), [AttentionShape(14, 2, 128, False)]
    bmm = torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda first, second, out_dtype: bmm(first.to(out_dtype), second.to(out_dtype)))
    monkeypatch.setattr(attention_check, "attend_block", blocks.attend_block_by_products)
    assert max(attention_check.block_errors(device, shapes)) < 0.005
    monkeypatch.setattr(attention_check, "attend_block", rounding_its_scores)
    assert max(attention_check.block_errors(device, shapes)) > 0.2


def stale_replays(run):
    first = run()
    return lambda: first


def spoil_products(patch, replica):
    """On any CPU, and for a tiny model's weights."""
    wrong = SimpleNamespace(linear=lambda weight, bias: lambda inputs: 0.9 * inputs @ weight.T)
    patch.setattr(products, "_LARGE_WEIGHT", 0)
    for module in (prepacked, cpu_kernels_check):
        patch.setattr(module, "product_kernel", lambda dtype: wrong)


DECODING_FAULTS = {
    "none": (lambda patch, replica: None, []),
    "prefill does not compile": (
        lambda patch, replica: patch.setattr(tiled_tree.TiledTreeAttention, "attend", fail_to_compile),
        [Part.TREE_KERNEL],
    ),
    "a step forgets its prompt": (
        lambda patch, replica: [
            patch.setattr(step, "merge_block", lambda *_: None),
            patch.setattr(step, "attention_kernel", lambda *_: None),
            patch.setattr(cpu_kernels_check, "attention_kernel", lambda *_: None),
        ],
        [Part.DECODER],
    ),
    "the CPU's kernel is wrong": (
        lambda patch, replica: spoil_attention(patch, cpu_kernels.AttentionKernel, torch.zeros_like),
        [Part.STEP_ATTENTION],
    ),
    "the CPU's products are wrong": (spoil_products, [Part.STEP_PRODUCTS]),
    "a step cannot be captured": (
        lambda patch, replica: patch.setattr(replica, "capture", fail_to_compile),
        [Part.GRAPHS],
    ),
    "a graph ignores new inputs": (
        lambda patch, replica: patch.setattr(replica, "capture", stale_replays),
        [Part.GRAPHS],
    ),
}


@pytest.fixture
def hosted_replica(tiny_model, device):
    config = config_with({"model.path": tiny_model("mistral")})
    actor = build_actor(device, config)
    replicas = InProcess(device).host("engine", ActorReplica, actor, config.actor_rollout_ref.rollout)
    replicas.shard.load_weights()
    tracing.decode_as_on_cuda(replicas.shard)
    return replicas


def assert_decodes_exactly(replica, folder):
    futures = [replica.submit(Request(tuple(PROMPTS[0]), Sampling(), 12, seed)) for seed in range(2)]
    replica.serve()
    replies = [future.result(0) for future in futures]
    padded = plain.Padded.of(PROMPTS, [reply.token_ids for reply in replies])
    expected = plain.log_probs_and_entropy(load_plain(folder), padded)[0][padded.mask > 0].detach()
    np.testing.assert_allclose(np.concatenate([reply.log_probs for reply in replies]), expected, atol=1e-4)


@pytest.mark.parametrize("fault", DECODING_FAULTS)
def test_a_faulty_part_of_decoding_is_named_and_left_out(
    fault, hosted_replica, tiny_model, device, monkeypatch, caplog
):
    inject, failing = DECODING_FAULTS[fault]
    inject(monkeypatch, hosted_replica.shard)
    checks = StartupChecks()
    checks.of_decoders(InProcess(device), hosted_replica)
    assert [verdict.part for verdict in checks.verdicts if verdict.problem] == failing
    replays = tracing.capture.replays
    assert_decodes_exactly(hosted_replica.shard, tiny_model("mistral"))
    assert len(warnings_of(caplog)) == len(failing)
    assert (tracing.capture.replays > replays) == (
        set(failing) <= {Part.TREE_KERNEL, Part.STEP_ATTENTION, Part.STEP_PRODUCTS}
    )
    hosted_replica.shard.capture = None  # Only then does a CPU take its kernel.
    assert_decodes_exactly(hosted_replica.shard, tiny_model("mistral"))


def test_the_models_own_forward_runs_once_for_the_decoder_and_its_graphs(hosted_replica, device):
    checks, forwards = StartupChecks(), []
    hosted_replica.shard.model.register_forward_hook(lambda *_: forwards.append(1))
    checks.of_decoders(InProcess(device), hosted_replica)
    assert [verdict.part for verdict in checks.verdicts[-2:]] == [Part.DECODER, Part.GRAPHS] and len(forwards) == 1


def test_a_capture_that_fails_later_in_the_run_costs_only_the_graphs(hosted_replica, tiny_model, caplog):
    hosted_replica.shard.capture = fail_to_compile
    assert_decodes_exactly(hosted_replica.shard, tiny_model("mistral"))
    [line] = warnings_of(caplog)
    assert "without CUDA graphs" in line and "M must be a power of 2" in line


@pytest.mark.parametrize("is_ended", [True, False])
def test_a_capture_that_cannot_be_ended_stops_the_run_and_names_the_key(is_ended, hosted_replica, device, monkeypatch):
    """torch goes back to the caller's stream only if the capture ends."""
    current = ["the caller's stream"]

    def failing_capture(*args, **options):
        current[0] = current[0] if is_ended else "the capture's stream"
        raise RuntimeError("operation failed due to a previous error during capture")

    checks = StartupChecks()
    with recorded_graphs(), mock.patch.multiple(torch.cuda, graph=failing_capture, current_stream=lambda: current[0]):
        hosted_replica.shard.capture = CudaCapture()
        with contextlib.nullcontext() if is_ended else pytest.raises(LockstepError, match="enforce_eager=true"):
            checks.of_decoders(InProcess(device), hosted_replica)
    assert [verdict.part for verdict in checks.verdicts if verdict.problem] == [Part.GRAPHS] * is_ended


BREAK_KERNELS = """
def at_start():
    from workers.cluster.devices.host import DeviceHost

    join = DeviceHost._join

    def join_and_break(*args):
        from workers.checks import cpu_kernels
        from workers.decoding import step
        from workers.model.attention.tiled_tree import TiledTreeAttention

        TiledTreeAttention.attend = lambda self, query, *others: query
        step.merge_block = lambda *args: None
        step.attention_kernel = cpu_kernels.attention_kernel = lambda *args: None  # It would not merge blocks.
        return join(*args)

    DeviceHost._join = join_and_break
"""


@pytest.mark.slow
def test_through_the_command_faulty_kernels_on_two_devices_change_no_result(tiny_model, tmp_path):
    def train(name, **changes):
        (folder := tmp_path / name).mkdir()
        settings = toy_settings(folder, tiny_model()) | {"trainer.n_gpus_per_node": 2, "trainer.save_freq": 1}
        settings |= {"trainer.total_training_steps": 1, "actor.use_kl_loss": True, **changes}
        output = run_command(folder, settings, PYTHONPATH=f"{tmp_path}:{Path(__file__).parents[2]}").output
        moments = read_tensors(folder / "run/global_step_1/actor/optimizer")
        lines = [line for line in output.splitlines() if "The start-up check" in line]
        return lines, {name: each for name, each in moments.items() if name.endswith("exp_avg")}, folder / "run"

    (tmp_path / "faults.py").write_text(BREAK_KERNELS)
    quiet, expected, _ = train("sound")
    hook = {"ray_kwargs.ray_init.runtime_env.worker_process_setup_hook": "faults.at_start"}
    (tree, decoder), moments, run = train("faulty", **hook)
    assert not quiet and "of tree attention" in tree and "of the embedded decoder" in decoder
    plain.assert_tensors_agree(moments, expected)
    assert read_metrics(run)[1]["perf/shared_token_ratio"] > 0.3


def test_an_nccl_error_keeps_its_cause():
    text = "NCCL error in: NCCLUtils.cpp:94, invalid usage\nncclInvalidUsage\nLast error:\nDuplicate GPU detected"
    message = str(fault_in(dist.DistBackendError(text), "the update"))
    assert "NCCLUtils.cpp:94" in message and "Duplicate GPU detected" in message and "lost touch" not in message


@pytest.mark.parametrize(
    "error",
    [RuntimeError(COMPILE_ERROR), BackendCompilerFailed(len, RuntimeError("both must have the same dtype"), None)],
    ids=["triton", "inductor"],
)
def test_a_compile_error_that_mentions_a_dtype_is_not_blamed_on_bf16(error, tiny_model, device, monkeypatch):
    def fail(*args):
        raise error

    monkeypatch.setattr(ModelShard, "forward", fail)
    config = config_with({"model.path": tiny_model()})
    with pytest.raises(RuntimeError) as raised:
        build_actor(dataclasses.replace(device, dtype=torch.bfloat16), config)
    assert raised.value is error
