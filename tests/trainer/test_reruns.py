"""What a second command does with a folder's checkpoint, up to its first step."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import pytest

from configs.compose import load_config
from configs.errors import LockstepError
from configs.user_code import UserCode
from tests.support.command import read_lines, run_warm
from tests.support.format_1 import FLAGS, contents, copy_run, write_other_model
from tests.support.sessions import overrides
from trainer.checkpoints.keeping import Keeper, Validated
from trainer.checkpoints.manifest import MARKER, Manifest
from trainer.preflight.inputs import load_inputs
from trainer.preflight.start import identity_of, start_of
from trainer.run.launch import _prepare, launch
from trainer.run.stopping import stop_for_one_call

STEP = Path("run/global_step_2")
FURTHER = {"trainer.total_training_steps": 5}
INSISTING = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": STEP, "model.path": "other"}


@pytest.fixture(autouse=True)
def in_a_finished_run(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_run(tmp_path))


def config_of(settings):
    return load_config(overrides(settings), ".", "settings")


def rewrite(folder=STEP, **changes):
    dataclasses.replace(Manifest.read(folder), **changes).write(folder)


def as_saved_today():
    config = config_of({})
    identity = identity_of(config, load_inputs(config, UserCode.given()))
    rewrite(settings=identity.settings, origin=identity.origin.digests(), code=identity.code)
    description = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(description | {"config": identity.settings}))


def prepared(settings):
    config = config_of(settings)
    return _prepare(config, UserCode.given(), start_of(config), None, None)


def run_again(settings):
    """For runs that end before they need a worker."""
    with stop_for_one_call() as stop:
        launch(config_of(settings), UserCode.given(), stop)


@pytest.mark.parametrize("change", [{"actor.optim.lr": 0.5}, {"trainer.seed": 3}, {}], ids=str)
def test_a_finished_run_does_not_pass_for_one_with_other_settings_or_code(change):
    as_saved_today()
    if not change:
        Path("score.py").write_text("def compute_score(**arguments):\n    return 0.25\n")
    with pytest.raises(LockstepError, match=r"(?s)would train nothing.*resume_mode=disable") as refusal:
        run_again(change)
    assert next(iter(change), "score.py: its code has changed") in str(refusal.value)
    assert prepared(change | FURTHER)[1].departures


@pytest.mark.parametrize("version", [1, 2])
def test_settings_that_only_log_or_limit_leave_nothing_to_train(version, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lockstep"), "propagate", True)
    if version == 2:
        as_saved_today()
    shutil.copytree("model", "moved")
    harmless = {"trainer.total_training_steps": 1, "trainer.dump_token_ids": True, "model.path": "moved"}
    run_again(harmless | {"reward.num_workers": 2})
    assert "Nothing to train" in caplog.text and "trainer.export" not in caplog.text
    (STEP / "actor/huggingface/model.safetensors").unlink()
    run_again({})
    assert f"python -m trainer.export {STEP.absolute()}" in caplog.text


def test_a_run_that_learnt_nothing_fails_again():
    progress = Manifest.read(STEP).progress
    rewrite(
        progress=dataclasses.replace(
            progress, learner=dataclasses.replace(progress.learner, skipped_steps={"actor": 2})
        )
    )
    assert prepared(FURTHER)[1].progress.learner.skipped_steps == {"actor": 2}
    with pytest.raises(LockstepError, match="the actor has learnt nothing for 2 step"):
        run_again({})


@pytest.mark.parametrize("column", [{"agent_name": "single_turn_agent"}, {"level": 3}], ids=str)
def test_rows_with_other_columns_are_another_runs(column):
    as_saved_today()
    rows = [json.dumps(row | column) + "\n" for row in read_lines("rows.jsonl")]
    Path("rows.jsonl").write_text("".join(rows))
    with pytest.raises(LockstepError, match="gives other truths, extra_info, agents or columns"):
        prepared(FURTHER)


def test_a_provisional_step_goes_when_the_run_finishes_and_a_regular_one_stays():
    keeper = Keeper(config_of({}).trainer, Manifest.read(STEP).run_id)
    rewrite(shutil.copytree(STEP, Path("run/global_step_3")), is_provisional=True)
    Path("run", MARKER).write_text("3")
    keeper.finish(5)
    assert list(Path("run").glob("global_step_*")) == [STEP] and Path("run", MARKER).read_text() == "2"
    rewrite(is_provisional=True)
    keeper.finish(5)
    assert not STEP.exists() and not Path("run", MARKER).exists()


@pytest.mark.parametrize("changed", ["nothing", "this run", "the run before"])
def test_steps_that_are_repeated_with_other_settings_are_kept(changed):
    as_saved_today()
    Path("rollouts/3.jsonl").write_text("first")
    metrics = Path("run/metrics.jsonl")
    metrics.write_text(metrics.read_text() + '{"step": 3, "data": {"a": 1}}\n')
    if changed == "the run before":
        description = json.loads(Path("run/run.json").read_text())
        description["config"]["trainer"]["seed"] = 3
        Path("run/run.json").write_text(json.dumps(description))
    run, _ = prepared(FURTHER | ({"trainer.seed": 3} if changed == "this run" else {}))
    run.clearing.carry_out()
    if changed == "nothing":
        assert not list(Path().glob("*/earlier"))
    else:
        assert contents(Path("rollouts/earlier")) == {"1/3.jsonl": b"first"}
        assert Path("run/earlier/1/metrics.jsonl").read_text() == metrics.read_text()


def test_insisting_on_another_models_step_spares_it_and_records_the_descent():
    write_other_model(Path("model"), Path("other"))
    before = contents(STEP)
    run, start = prepared(INSISTING | FURTHER | {"trainer.max_actor_ckpt_to_keep": 1})
    assert start.inherited["actor"] == str(STEP.absolute())
    later = shutil.copytree(STEP, Path("run/global_step_3"))
    rewrite(later, progress=dataclasses.replace(start.progress, step=3))
    rewrite(later, run_id=start.run_id, settings=run.identity.settings, origin=run.identity.origin.digests())
    Path("run", MARKER).write_text("3")
    keeper = Keeper(run.config.trainer, start.run_id)
    keeper.record(2, Validated({"val-core/acc": 1.0}, only_if_best=False))
    keeper.prune(3)
    assert contents(STEP) == before
    evaluation = config_of({"model.path": "other", "trainer.val_only": True})
    assert start_of(evaluation).folder == later.absolute()
    rewrite(later, inherited=start.inherited)
    assert start_of(evaluation).folder is None
    assert prepared(FURTHER | {"model.path": "other"})[1].inherited == start.inherited


@pytest.mark.slow
def test_a_run_whose_last_steps_are_skipped_exports_nothing_and_its_retry_fails():
    Path("mine.py").write_text(
        "from workers.training.policy_losses import vanilla\n"
        "def loss(actions, config):\n"
        "    losses, metrics = vanilla(actions, config)\n"
        "    return losses * float('nan'), metrics\n"
    )
    write_other_model(Path("model"), Path("other"))
    settings = (
        INSISTING | FURTHER | {"actor.policy_loss.loss_mode": "mine.py:loss", "trainer.max_actor_ckpt_to_keep": 1}
    )
    failed = run_warm(Path.cwd(), settings, *FLAGS, check=False)
    assert failed.code == 1 and "learnt nothing for 3" in failed.output and "goes on from" not in failed.output, (
        failed.output
    )
    last = Path("run/global_step_5")
    assert "actor" in Manifest.read(last).inherited and (STEP / "actor").is_dir()
    assert not list(last.glob("actor/huggingface/*.safetensors"))
    with pytest.raises(LockstepError, match="learnt nothing for 3"):
        run_again(settings | {"trainer.resume_mode": "auto", "trainer.resume_from_path": None})


@pytest.mark.slow
def test_a_run_that_saves_nothing_leaves_no_provisional_step():
    rewrite(is_provisional=True)
    run_warm(Path.cwd(), {"trainer.total_training_steps": 3, "trainer.save_freq": -1}, *FLAGS)
    assert Path("rollouts/3.jsonl").exists() and not STEP.exists() and start_of(config_of({})).folder is None
