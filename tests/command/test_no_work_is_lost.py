"""With default settings no work is lost, and no run is taken for another. Each test begins with a run of 0.1.0."""

import json
import logging
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.support.command import read_lines, read_metrics, read_tensors, run_command, run_warm
from tests.support.format_1 import FLAGS, contents, copy_run, write_other_model
from tests.support.models import load_plain
from tests.support.sessions import overrides
from trainer.checkpoints.exports.conversion import convert
from trainer.main_ppo_sync import main
from trainer.report.build import write_report
from trainer.report.samples import SampleReader

RAISES_IN_STEP_4 = """
import pathlib

def faulty(**arguments):
    if pathlib.Path(__file__).with_name("rollouts").joinpath("3.jsonl").exists():
        raise ValueError("the first error")
    return compute_score(**arguments)
"""

NON_FINITE_LOSS = """
from workers.training.policy_losses import vanilla

def loss(actions, config):
    losses, metrics = vanilla(actions, config)
    return losses * float("nan"), metrics
"""

LAUNCHER = """
import sys
from configs.errors import LockstepError
from trainer.main_ppo_sync import main
from trainer.tracking.dumps import Dumper
from rollout.engines.embedded import ColocatedEngine
from workers.cluster.faults import WorkerLost
from workers.roles.handles import TrainedRole

def fail(kind, name, call, error):
    real, calls = getattr(kind, name), []
    def failing(*args, **kwargs):
        calls.append(name)
        if len(calls) == call:
            raise error
        return real(*args, **kwargs)
    setattr(kind, name, failing)

{fault}
sys.exit(main())
"""

FAST_CLOCK = """
import sys
import configs.schema.trainer
from trainer.main_ppo_sync import main

configs.schema.trainer._AUTO_SAVE_MINUTES = 1e-6
sys.exit(main())
"""

TO_STEP_5 = {"trainer.total_training_steps": 5, "trainer.val_before_train": False}


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("global_step_")) for path in folder.glob("global_step_*"))


def report_of(folder, tmp_path):
    write_report([folder], tmp_path / "page.html", SampleReader())
    page = (tmp_path / "page.html").read_text()
    [run] = json.JSONDecoder().raw_decode(page, page.index('{"runs":'))[0]["runs"]
    return run


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = copy_run(tmp_path_factory.mktemp("resumed"))
    return folder, run_command(folder, {"trainer.total_training_steps": 3}, *FLAGS).output


@pytest.fixture
def dry_run(tmp_path, capsys, monkeypatch):
    """In the test's folder. Returns the exit code and the output."""
    for name in ("handlers", "propagate", "level"):  # The entry point sets them.
        monkeypatch.setattr(logger := logging.getLogger("lockstep"), name, getattr(logger, name))
    monkeypatch.chdir(tmp_path)

    def run(changes):
        settings = TO_STEP_5 | {"trainer.dry_run": True, "reward.trial_rows": 0} | changes
        return main([*FLAGS, *overrides(settings)]), "".join(capsys.readouterr())

    return run


def test_a_run_of_format_1_resumes_exports_and_opens_in_the_report(resumed, tmp_path):
    folder, output = resumed
    old = copy_run(tmp_path / "old")
    assert "Resumed from" in output and not list(folder.glob("*/earlier"))
    now, before = (contents(each / "run/global_step_2") for each in (folder, old))
    records = [json.loads(each.pop("validation.json")) for each in (now, before)]  # The resume validates it again.
    assert records[0].pop("metrics").items() >= records[1].pop("metrics").items()
    assert now == before and records[0] == records[1]
    assert contents(old / "rollouts").items() < contents(folder / "rollouts").items()
    metrics = read_metrics(folder / "run")
    assert metrics[1] == read_metrics(old / "run")[1] and metrics[3]["critic/values/max"] != 0
    assert convert(old / "run", "actor", tmp_path / "export", "float32", None, False) == 2
    exports = [
        load_plain(each).state_dict() for each in (tmp_path / "export", old / "run/global_step_2/actor/huggingface")
    ]
    torch.testing.assert_close(*exports, atol=0, rtol=0)
    for run, steps in [(old, ["1", "2"]), (folder, ["1", "2", "3"])]:
        assert list(report_of(run / "run", tmp_path)["samples"]["train"]["steps"]) == steps


def test_a_run_with_no_save_key_saves_and_exports_its_last_step(resumed):
    last = resumed[0] / "run/global_step_3"
    assert saved_steps(resumed[0] / "run") == [2, 3]
    exported = load_plain(last / "actor/huggingface").model.norm.weight.detach()
    assert torch.equal(exported, read_tensors(last / "actor/model")["model.model.norm.weight"])


def another_model():
    write_other_model(Path("model"), Path("other"))
    return {"model.path": "other"}


def another_critic():
    write_other_model(Path("model"), Path("other"))
    return {"critic.model.path": "other"}


def replaced_weights():
    write_other_model(Path("model"), Path("model"))
    return {}


def edited_rows(old, new):
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace(old, new))
    return {}


OTHER_RUNS = {
    "model": (another_model, "actor_rollout_ref.model.path is other, and was model, with other weights"),
    "critic": (another_critic, "critic.model.path is other, and was model, with other weights"),
    "rows": (lambda: edited_rows("row 5", "row 9"), "gives other rows"),
    "replaced": (replaced_weights, "the weights in model have been replaced"),
    "truths": (lambda: edited_rows('"5"', '"9"'), "gives other truths"),
}


@pytest.mark.parametrize(
    ("version", "change"), [*((2, name) for name in OTHER_RUNS), (1, "model"), (1, "critic"), (1, "rows")]
)
def test_auto_refuses_another_run_and_its_advice_works(version, change, resumed, dry_run, tmp_path):
    copy_run(tmp_path) if version == 1 else shutil.copytree(resumed[0], tmp_path, dirs_exist_ok=True)
    make, reason = OTHER_RUNS[change]
    changes = make()
    code, output = dry_run(changes)
    assert code == 1 and "is of another run" in output and reason in output, output
    insisting = dict(word.split("=") for word in output.partition("even so, set ")[2].split())
    code, output = dry_run(changes | insisting)
    assert code == 0 and reason in output and "From the checkpoint of step" in output, output
    code, output = dry_run(changes | {"trainer.resume_mode": "disable"})
    assert code == 0 and "From the checkpoint" not in output and "would move earlier results" in output, output


@pytest.mark.parametrize("version", [1, 2])
def test_the_same_model_and_rows_resume_from_other_files(version, resumed, dry_run, tmp_path):
    copy_run(tmp_path) if version == 1 else shutil.copytree(resumed[0], tmp_path, dirs_exist_ok=True)
    shutil.copytree("model", "moved", ignore=shutil.ignore_patterns("*.safetensors"))
    load_plain("model").save_pretrained("moved", max_shard_size=1000)
    assert len(list(Path("moved").glob("*.safetensors"))) > 1
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(read_lines("rows.jsonl")), "moved.parquet")
    if version == 2:
        shutil.rmtree("model")
    code, output = dry_run({"model.path": "moved", "data.train_files": "moved.parquet"})
    assert code == 0 and f"From the checkpoint of step {version + 1}" in output, output


def test_an_evaluation_takes_a_checkpoint_only_of_the_model_that_it_names(dry_run, tmp_path):
    copy_run(tmp_path)
    assert "From the checkpoint of step 2" in dry_run({"trainer.val_only": True})[1]
    code, output = dry_run({"trainer.val_only": True, **another_model()})
    assert code == 0 and "From the checkpoint" not in output and "Evaluating the model as it is named" in output, output


@pytest.mark.slow
def test_an_evaluation_scores_the_named_model(tmp_path):
    copy_run(tmp_path)
    write_other_model(tmp_path / "model", tmp_path / "other")
    before = {name: contents(tmp_path / name) for name in ("run", "rollouts", "validation")}
    run_warm(tmp_path, {"trainer.val_only": True, "model.path": "other", "trainer.dump_token_ids": True}, *FLAGS)
    [dump] = tmp_path.glob("run-eval/*/validation/*.jsonl")

    def replies(model):
        prompts = [torch.tensor([line["prompt_ids"]]) for line in read_lines(dump)]
        return [load_plain(model).generate(each, max_new_tokens=8)[0, each.shape[1] :].tolist() for each in prompts]

    sampled = [line["response_ids"] for line in read_lines(dump)]
    assert sampled == replies(tmp_path / "other") != replies(tmp_path / "run/global_step_2/actor/huggingface")
    assert {name: contents(tmp_path / name) for name in before} == before


def with_a_faulty_reward(folder):
    (folder / "score.py").write_text((folder / "score.py").read_text() + RAISES_IN_STEP_4)
    return TO_STEP_5 | {"reward.custom_reward_function.name": "faulty"}


def state_at_3(folder):
    return {path.parts[-3:-1]: read_tensors(path.parent) for path in folder.glob("run/global_step_3/*/*/.metadata")}


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_reward_that_raises_loses_no_step(devices, resumed, tmp_path):
    settings = with_a_faulty_reward(copy_run(tmp_path)) | {"trainer.n_gpus_per_node": devices}
    finished = run_warm(tmp_path, settings, *FLAGS, check=False)
    assert finished.code == 1 and "the first error" in finished.output and saved_steps(tmp_path / "run") == [2, 3]
    assert "Step 3 is saved" in finished.output
    torch.testing.assert_close(state_at_3(tmp_path), state_at_3(resumed[0]), atol=1e-4 * (devices - 1), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("fail(Dumper, 'write', 1, LockstepError('Cannot write the dump.'))", "Error: Cannot write the dump."),
        ("fail(ColocatedEngine, 'expect', 2, WorkerLost('A server died.'))", "used up trainer.max_restarts=0"),
    ],
    ids=["dump", "restarts"],
)
def test_other_errors_lose_no_step_either(fault, message, resumed, tmp_path):
    launcher = ("-c", LAUNCHER.format(fault=fault))
    settings = TO_STEP_5 | {"trainer.max_restarts": 0}
    run_command(copy_run(tmp_path), settings, *FLAGS, check=False, launcher=launcher).assert_refused(message)
    assert saved_steps(tmp_path / "run") == [2, 3]
    torch.testing.assert_close(state_at_3(tmp_path), state_at_3(resumed[0]), atol=0, rtol=0)


@pytest.mark.slow
def test_weights_that_are_half_way_through_a_step_are_not_saved(tmp_path):
    """In step 4 the critic has updated, and the actor has not."""
    launcher = ("-c", LAUNCHER.format(fault="fail(TrainedRole, 'update', 4, LockstepError('Half-way.'))"))
    run_command(copy_run(tmp_path), TO_STEP_5, *FLAGS, check=False, launcher=launcher).assert_refused("Half-way.")
    assert 3 in read_metrics(tmp_path / "run") and saved_steps(tmp_path / "run") == [2]


@pytest.mark.slow
def test_a_failed_rescue_does_not_hide_the_first_error(tmp_path):
    launcher = ("-c", LAUNCHER.format(fault="fail(TrainedRole, 'start_writing', 1, RuntimeError('the second error'))"))
    output = run_command(
        tmp_path, with_a_faulty_reward(copy_run(tmp_path)), *FLAGS, check=False, launcher=launcher
    ).output
    assert "the first error" in output.partition("Step 3 could not be saved. RuntimeError: the second error")[2], output
    assert saved_steps(tmp_path / "run") == [2]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A second run in the same folder, with a fast clock, and with no finite gradient."""
    folder = copy_run(tmp_path_factory.mktemp("swept"))
    (folder / "mine.py").write_text(NON_FINITE_LOSS)
    settings = TO_STEP_5 | {"trainer.resume_mode": "disable", "actor.policy_loss.loss_mode": "mine.py:loss"}
    settings |= {"trainer.max_actor_ckpt_to_keep": 2}
    return folder, run_command(folder, settings, *FLAGS, check=False, launcher=("-c", FAST_CLOCK))


@pytest.mark.slow
def test_a_fresh_start_moves_the_older_run_aside_whole(swept, tmp_path):
    folder, finished = swept
    old, earlier = copy_run(tmp_path / "old"), folder / "run/earlier/1"
    for name in ("rollouts", "validation"):
        assert contents(folder / name / "earlier/1") == contents(old / name)
    assert contents(earlier) | {"run.json": None} == contents(old / "run") | {"run.json": None}
    assert (
        report_of(earlier, tmp_path)["samples"]["train"]["steps"]
        == report_of(old / "run", tmp_path)["samples"]["train"]["steps"]
    )
    assert str(earlier) in finished.output


@pytest.mark.slow
def test_a_run_whose_updates_are_all_skipped_stops(swept):
    folder, finished = swept
    finished.assert_refused("non-finite gradient", "the actor has learnt nothing for 3 step(s)")
    assert list(read_metrics(folder / "run")) == [1, 2, 3]


@pytest.mark.slow
def test_the_clock_saves_by_default_and_keeps_only_its_newest(swept):
    run = swept[0] / "run"
    assert all("timing_s/save_checkpoint" in step for step in read_metrics(run).values())
    assert saved_steps(run) == [3]
