"""What the plan chooses to save traffic, and what becomes of the choice when memory runs out."""

import dataclasses

import pytest
import transformers

from configs.replicas import PoolShape
from configs.roles import roles_of
from scripts.rehearsal.ranks import QWEN2_32B
from tests.support.sessions import config_with
from trainer.preflight.choices import chosen_phases, chosen_roles
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.memory import Workload
from trainer.preflight.shapes import ModelShape
from trainer.run.restarts import Restarts
from workers.roles.handles import PassTooLarge

CLUSTER = Hardware("cuda", "bfloat16", 80 * GIB, PoolShape(8, 8, "trainer"))
TRAFFIC_KEYS = ("keep_gathered", "reduce_once")
JOB = {"algorithm.adv_estimator": "grpo", "data.max_response_length": 8000, "rollout.n": 8, "rollout.name": "vllm"}
JOB |= {"rollout.tensor_model_parallel_size": 4, "data.train_batch_size": 64}


@pytest.fixture(scope="module")
def workload():
    return Workload({"actor": ModelShape.of(transformers.AutoConfig.for_model(**QWEN2_32B))}, 0, 0, 8000)


def update_of(settings, workload, hardware=CLUSTER):
    return chosen_phases(config_with(JOB | settings), workload, hardware)[-1]


@pytest.mark.parametrize(
    ("tensor", "asked", "chosen"),
    [
        (1, {}, (None, None)),
        (4, {}, (True, None)),
        (8, {}, (True, True)),
        (8, {"keep_gathered": False}, (False, True)),
        (8, {"reduce_dtype": "bf16"}, (True, None)),
        (1, {"reduce_once": True}, (None, True)),
    ],
)
def test_the_plan_spends_the_memory_that_is_free_and_changes_nothing_that_was_set(tensor, asked, chosen, workload):
    settings = {f"actor.fsdp_config.{key}": value for key, value in asked.items()}
    sharding = update_of(settings | {"actor.tensor_model_parallel_size": tensor}, workload).role.sharding
    assert (sharding.keep_gathered, sharding.reduce_once) == chosen


@pytest.mark.parametrize(
    ("asked", "bytes_per_parameter"),
    [
        ({}, 4 * (2 + 2 + 4)),
        ({"reduce_dtype": "bf16"}, 4 * (2 + 2 + 2)),
        ({"keep_gathered": True}, 2 + 4 * 4),
        ({"keep_gathered": True, "reduce_once": True}, 2 + 4),
    ],
)
def test_the_traffic_of_four_micro_batches_by_hand(asked, bytes_per_parameter, workload):
    passes = update_of({f"actor.fsdp_config.{key}": value for key, value in asked.items()}, workload).passes
    assert passes.count == 4
    assert passes.traffic.between_nodes == pytest.approx(32.76e9 * bytes_per_parameter * 63 / 64, rel=0.02)


def test_one_device_has_no_traffic_to_save(workload):
    alone = dataclasses.replace(CLUSTER, memory=10**4 * GIB, pool=PoolShape(1, 1, "trainer"))
    config = config_with(JOB | {"rollout.tensor_model_parallel_size": 1})
    assert chosen_roles(config, workload, alone)[0].sharding == roles_of(config)[0].sharding


def test_the_plan_recomputes_as_few_layers_as_fit(workload):
    def update_with(gib, settings={}, **changes):  # noqa: B006
        hardware = dataclasses.replace(CLUSTER, memory=gib * GIB, **changes)
        return update_of({f"actor.fsdp_config.{key}": False for key in TRAFFIC_KEYS} | settings, workload, hardware)

    chosen = update_with(120)
    count = chosen.role.model.recomputed_layers
    one_fewer = update_with(120, {"model.recomputed_layers": count - 1})
    assert 0 < count < 64 and one_fewer.role.model.recomputed_layers == count - 1
    assert chosen.bytes + chosen.margin <= 0.85 * 120 * GIB < one_fewer.bytes + one_fewer.margin
    assert chosen.margin > 0  # Its passes have 16,000 tokens, and the budget is 16,384.
    assert update_with(1000).role.model.recomputed_layers == 0
    assert update_with(20).role.model.recomputed_of(64) == 64
    assert update_with(1000, {"model.enable_activation_offload": True}).role.model.recomputed_of(64) == 64
    assert update_with(1000, device_type="cpu").role.model.recomputed_layers == 0
    assert update_with(1000, device_type="cpu", free=20 * GIB).role.model.recomputed_of(64) == 64


def test_the_choice_goes_before_the_token_budget_when_memory_runs_out():
    restarts = Restarts(limit=0, spends_spare_memory=True)
    fault = PassTooLarge("Out of memory.", roles_of(config_with({}))[0], tokens=60)
    restarts.allow(fault)
    assert restarts.has_run_out_of_memory and not restarts.token_caps
    restarts.allow(fault)
    assert restarts.token_caps == {"actor": 30}
