"""A frozen teacher is one function of the config. The checks, the plan, the estimate and the start then know it."""

import dataclasses
import logging

import numpy as np
import pytest

from configs import roles
from configs.errors import Findings, LockstepError
from configs.replicas import PoolShape
from configs.roles import RoleSpec
from configs.schema import Layout, ModelConfig, PassLimits
from configs.user_code import UserCode
from tests.support import plain
from tests.support.command import toy_settings
from tests.support.in_process import InProcess, start_roles
from tests.support.models import load_plain
from tests.support.sessions import config_with
from trainer.preflight.dry_run import dry_run
from trainer.run.restarts import Restarts
from workers.roles.handles import PassTooLarge
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS


@pytest.fixture
def add_teacher(tiny_model, monkeypatch):
    def add(**changes):
        teacher = RoleSpec(
            name="teacher",
            section="distillation",
            model=ModelConfig(str(tiny_model("qwen3"))),
            path_key="distillation.model.path",
            temperature=2.0,
            limits=PassLimits(tokens=64, sequences=None),
            budget_key="distillation.max_token_len_per_gpu",
        )
        teacher = dataclasses.replace(teacher, **changes)
        monkeypatch.setattr(roles, "SOURCES", (*roles.SOURCES, lambda config: [teacher]))
        return teacher

    return add


@pytest.fixture
def config(tiny_model, tmp_path):
    return config_with(toy_settings(tmp_path, tiny_model()) | {"trainer.dry_run": True})


def plan(config):
    with UserCode.given().in_use() as code:
        dry_run(config, {}, code, Findings())


def test_a_teacher_starts_frozen_and_gives_its_own_models_log_probs(add_teacher, config, tiny_model, device):
    add_teacher()
    started = start_roles(config, InProcess(device))
    teacher = started.named("teacher").shards.shard
    assert "teacher" not in started.trained and not teacher.sharded.trained_parameters()

    prompts, responses = [[2, 7, 8]] * 2, [[9, 10, 11], [12]]
    batch = TokenBatch.of(prompts, responses, [[1, 1, 1], [1]], [0, 0])
    padded = plain.Padded.of(prompts, responses)
    expected = plain.log_probs_and_entropy(load_plain(tiny_model("qwen3")), padded, 2.0)[0][padded.mask > 0]
    np.testing.assert_allclose(teacher.forward([batch]).outputs[LOG_PROBS], expected.detach(), atol=1e-5)


def test_the_dry_run_plans_for_a_teacher_on_its_own_pool(add_teacher, config, tiny_model, capsys):
    add_teacher(pool=PoolShape(2, 2, "distillation"), layout=Layout(tensor=2))
    plan(config)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    [at] = [index for index, line in enumerate(lines) if line.startswith("distillation: 2 node(s) x 2 cpu")]
    parameters = load_plain(tiny_model("qwen3")).num_parameters()
    assert lines[at + 1] == f"distillation: TP 2 x PP 1 x DP 2, {parameters:,} parameters"
    assert any(line.startswith("teacher pass") and line.endswith("on distillation") for line in lines)


def test_a_teachers_layout_is_checked_against_the_pool(add_teacher, config):
    add_teacher(layout=Layout(tensor=2))
    with pytest.raises(LockstepError, match=r"distillation: tensor_model_parallel_size=2 .* the pool's 1 device"):
        plan(config)


def test_a_restart_halves_a_teachers_budget_and_names_its_key(add_teacher, caplog):
    restarts = Restarts(limit=0)
    with caplog.at_level(logging.WARNING, "lockstep"):
        restarts.allow(PassTooLarge("Out of memory.", add_teacher(), tokens=60))
    assert restarts.token_caps == {"teacher": 30}
    assert "set distillation.max_token_len_per_gpu=30" in caplog.text
