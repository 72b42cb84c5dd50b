"""Compiled layers on the CPU. One test runs Inductor, and the others stop after AOTAutograd."""

import dataclasses
import logging

import numpy as np
import pytest
import torch

from configs.roles import roles_of
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.cuda_stand_ins import late_copies
from tests.support import plain
from tests.support.in_process import InProcess, start_roles
from tests.support.models import load_plain
from tests.support.objectives import policy_sum, update_in_one_pass
from tests.support.ranks import add_noise, gradients
from tests.support.sessions import config_with
from workers.checks.verdict import Part
from workers.model.fast_paths import FastPaths
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS
from workers.training import compiling

PROMPTS, RESPONSES = [[2, 9, 8, 7, 6, 5, 11, 12]] * 2, [[10, 11, 12, 13, 1], [10, 30, 21]]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, [[1] * 5, [1] * 3], [0, 0])
ADVANTAGES = np.linspace(-1, 2, 8)
TINY_MODELS = {model_type: model_type.removesuffix("_text") for model_type in compiling.MODEL_TYPES}


@pytest.fixture(autouse=True)
def compiles_here(monkeypatch):
    monkeypatch.setattr(compiling, "compiles_on", lambda device_type: True)


def started(model, device, settings={}):  # noqa: B006
    base = {"model.path": model, "algorithm.adv_estimator": "grpo", "actor.optim.clip_grad": 1e9}
    config = config_with(base | settings)
    roles = start_roles(config, InProcess(device))
    return roles, policy_sum(BATCH, config.actor_rollout_ref.actor, ADVANTAGES)


def assert_update_is_exact(roles, prepared, folder):
    update_in_one_pass(roles.actor.shards.shard, prepared, 0.0)
    model, padded = load_plain(folder), plain.Padded.of(PROMPTS, RESPONSES)
    (-plain.log_probs_and_entropy(model, padded)[0][padded.mask > 0] * torch.tensor(ADVANTAGES)).sum().backward()
    exact = {name: each.grad for name, each in model.named_parameters()}
    plain.assert_tensors_agree(gradients(roles.actor.shards.shard), exact)


@pytest.mark.parametrize(
    "name", [name if name == "qwen3" else pytest.param(name, marks=pytest.mark.slow) for name in TINY_MODELS.values()]
)
def test_the_update_of_each_compiled_family_equals_plain_code(name, tiny_model, device):
    with compiled_by("aot_eager"):
        roles, prepared = started(tiny_model(name), device)
        assert roles.actor.fast_paths.compiled_layers
        with torch.profiler.profile() as profile:
            assert_update_is_exact(roles, prepared, tiny_model(name))
    assert any(event.name == "CompiledFunctionBackward" for event in profile.events())


@pytest.mark.slow
def test_inductors_layers_under_fsdp_give_the_same_bits_with_any_recomputation_or_offloading(tiny_model, device):
    device = dataclasses.replace(device, dtype=torch.bfloat16)

    def gradients_with(settings):
        roles, prepared = started(tiny_model("qwen2"), device, settings)
        assert roles.actor.fast_paths.compiled_layers == ("actor.use_torch_compile" not in settings)
        update_in_one_pass(roles.actor.shards.shard, prepared, 0.0)
        roles.actor.rest()
        roles.actor.shards.shard.wake()
        return gradients(roles.actor.shards.shard)

    with compiled_by("inductor"), late_copies():
        of_all, of_one, of_none = (gradients_with({"model.recomputed_layers": count}) for count in (2, 1, 0))
        offloaded = gradients_with({"actor.fsdp_config.param_offload": True})
    torch.testing.assert_close([of_one, of_none, offloaded], [of_all] * 3, rtol=0, atol=0)
    ours, theirs = (
        torch.cat([each.flatten() for each in own.values()])
        for own in (of_all, gradients_with({"actor.use_torch_compile": False}))
    )
    assert 0 < (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.slow
def test_a_compiled_adapter_under_fsdp_trains_and_can_be_switched_off(tiny_model, device):
    def results(compiles):
        settings = {"model.lora_rank": 4, "actor.use_torch_compile": compiles}
        roles, prepared = started(tiny_model("qwen2"), dataclasses.replace(device, dtype=torch.bfloat16), settings)
        actor = roles.actor.shards.shard
        assert actor.fast_paths().compiled_layers == compiles
        add_noise(actor, "lora_B", 0.1)
        passes = [run([BATCH]).outputs[LOG_PROBS] for run in (actor.forward, actor.forward_without_adapter)]
        assert np.abs(passes[0] - passes[1]).max() > 0.1
        update_in_one_pass(actor, prepared, 0.0)
        return passes, [state["exp_avg"].to_local() for state in actor.optimizer.state.values()]

    with compiled_by("aot_eager"):
        torch.testing.assert_close(results(True), results(False), rtol=0.02, atol=0.002)


def not_compiling(graph, example_inputs):
    raise RuntimeError("no compiler")


def with_wrong_gradients(graph, example_inputs):
    return lambda *inputs: [each + (each - each.detach()) if torch.is_tensor(each) else each for each in graph(*inputs)]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "cause"), [(not_compiling, "no compiler"), (with_wrong_gradients, "differs")])
def test_faulty_layers_are_named_and_the_update_stays_exact(backend, cause, tiny_model, device):
    with compiled_by(backend):
        roles, prepared = started(tiny_model(), device)
        [failed] = [verdict for verdict in roles.checks.verdicts if verdict.problem]
        assert failed.part is Part.COMPILED_LAYERS and cause in failed.problem
        assert_update_is_exact(roles, prepared, tiny_model())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("mixtral", {}, "mixtral is not among gemma2"),
        ("llama", {"model.use_remove_padding": False}, "it takes the plain path"),
        ("llama", {"model.enable_activation_offload": True}, "it offloads activations"),
    ],
)
def test_what_is_not_compiled_is_named(name, settings, reason, tiny_model, device, caplog):
    caplog.set_level(logging.INFO, "lockstep")
    roles, _ = started(tiny_model(name), device, settings)
    assert not roles.actor.fast_paths.compiled_layers
    assert f"The actor's layers are not compiled: {reason}" in caplog.text


@pytest.mark.parametrize("size", ["tensor_model", "pipeline_model", "ulysses_sequence"])
def test_only_data_parallel_layouts_are_compiled(size, tiny_model, device):
    config = config_with({"model.path": tiny_model(), "trainer.n_gpus_per_node": 2, f"actor.{size}_parallel_size": 2})
    assert compiling.obstacle(device, roles_of(config)[0], FastPaths(True, True)) == "it uses TP, PP or CP"


def test_verls_switch_turns_off_the_actor_and_its_reference():
    settings = {"actor.use_torch_compile": False, "actor.fsdp_config.use_torch_compile": True}
    config = config_with(settings | {"critic.use_torch_compile": True})
    policy = config.actor_rollout_ref
    assert not policy.actor.fsdp_config.use_torch_compile and not policy.ref.fsdp_config.use_torch_compile
    assert config.critic.fsdp.use_torch_compile
