"""What a start moves aside, in a folder that holds a real run."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from configs.compose import load_config
from configs.errors import LockstepError
from configs.secrets import shareable_settings
from tests.support.format_1 import contents, copy_run
from tests.support.runs import write_evaluation
from tests.support.sessions import overrides
from trainer.checkpoints.folders.aside import Clearing
from trainer.checkpoints.folders.evaluation import apart_from_training
from trainer.checkpoints.folders.lock import folders_locked
from trainer.checkpoints.keeping import Keeper, Validated
from trainer.preflight.start import start_of
from trainer.step_log import StepLog
from trainer.tracking.metrics_file import MetricsFile
from trainer.tracking.owners import tensorboard_folder

AFRESH = {"trainer.resume_mode": "disable"}


@pytest.fixture(autouse=True)
def in_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_run(tmp_path))
    monkeypatch.delenv("TENSORBOARD_DIR", raising=False)


def config_of(settings):
    return load_config(overrides(settings), ".", "settings")


def start(settings):
    """As far as a run gets before its first step."""
    config = config_of(settings)
    found = start_of(config)
    if config.trainer.val_only:
        config = dataclasses.replace(config, trainer=apart_from_training(config.trainer, found))
    trainer = config.trainer
    clearing = Clearing(trainer, found)
    clearing.refuse_moving_inputs(shareable_settings(config))
    clearing.carry_out()
    trainer.run_folder.mkdir(exist_ok=True)
    step = found.progress.step
    return MetricsFile(trainer.run_folder, shareable_settings(config), step, trainer.val_only, trainer.dump_folders)


def dumps_of(run):
    """Where its run.json says that they are."""
    folder = Path(run, json.loads(Path(run, "run.json").read_text())["dumps"]["train"])
    return {path.name: path.read_bytes() for path in folder.glob("*.jsonl")}


def without_description(folder):
    return {name: content for name, content in contents(Path(folder)).items() if name != "run.json"}


@pytest.mark.parametrize("kind", ["disable", "no checkpoint", "foreign step"])
def test_a_new_run_moves_the_older_one_aside_and_leaves_the_users_files(kind):
    settings = AFRESH if kind == "disable" else {}
    if kind != "disable":
        shutil.move("run/global_step_2", "elsewhere")
    if kind == "foreign step":
        settings = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": "elsewhere"}
    Path("run/report.html").write_text("old")
    run, dumps = without_description("run"), dumps_of("run")
    Path("run/notes.txt").touch()
    (events := Path("tensorboard_log/lockstep/run")).mkdir(parents=True)
    (events / "events.out.tfevents.1.host").write_text("old")
    start(settings | {"trainer.logger": "tensorboard"})
    assert without_description("run/earlier/1") == run and dumps_of("run/earlier/1") == dumps
    assert {path.name for path in Path("run").iterdir()} == {"earlier", "notes.txt", "run.json"} and not dumps_of("run")
    assert contents(events) == {"earlier/1/events.out.tfevents.1.host": b"old"}


@pytest.mark.parametrize("places", [["rollouts"] * 3, ["run/a", "run/b", "run/a"], ["a", "b", "a"]], ids=str)
def test_each_run_of_a_sweep_keeps_its_own_dumps(places):
    first = dumps_of("run")
    for number, place in enumerate(places):
        start(AFRESH | {"trainer.rollout_data_dir": place})
        Path(place, "1.jsonl").write_text(str(number))
    expected = [first, *({"1.jsonl": b"%d" % number} for number in range(3))]
    assert [dumps_of(run) for run in ("run/earlier/1", "run/earlier/2", "run/earlier/3", "run")] == expected


def test_runs_in_two_folders_take_turns_in_one_folder_of_dumps():
    first = dumps_of("run")
    start({})
    assert dumps_of("run") == first and not list(Path().glob("*/earlier"))
    start({"trainer.default_local_dir": "second"})
    assert dumps_of("run") == first and not dumps_of("second")
    Path("rollouts/3.jsonl").write_text("second")
    start({})
    assert dumps_of("second") == {"3.jsonl": b"second"} and not Path("rollouts/3.jsonl").exists()


def test_two_runs_cannot_dump_into_one_folder_at_once():
    second = config_of({"trainer.default_local_dir": "second"})
    refusal = pytest.raises(LockstepError, match=r"Another run is using .* give trainer.rollout_data_dir a new")
    with folders_locked(config_of({}).trainer), refusal, folders_locked(second.trainer):
        pass


def test_evaluations_are_moved_aside_with_the_steps_that_they_are_of():
    shutil.copytree("run/global_step_2", "run/global_step_3")
    write_evaluation(Path("run/evaluations/1"), 1, steps=[0, 2])
    write_evaluation(Path("run/evaluations/2"), 2, steps=[0, 3])
    start({"trainer.resume_mode": "resume_path", "trainer.resume_from_path": "run/global_step_2"})
    start(AFRESH)
    found = {str(path) for path in Path("run").glob("**/evaluations/*")}
    assert found == {"run/earlier/1/evaluations/2", "run/earlier/2/evaluations/1"}


def test_going_back_to_an_earlier_step_keeps_the_later_ones():
    start({}).log(StepLog(3, {"a": 3}), [])
    shutil.copytree("run/global_step_2", "run/global_step_3")
    for name in ("run/latest_checkpointed_iteration.txt", "run/best_checkpointed_iteration.txt", "rollouts/3.jsonl"):
        Path(name).write_text("3")
    metrics = Path("run/metrics.jsonl").read_bytes()
    start({"trainer.resume_mode": "resume_path", "trainer.resume_from_path": "run/global_step_2"})
    assert contents(Path("run/earlier/1/global_step_3")) == contents(Path("run/global_step_2"))
    assert Path("run/earlier/1/metrics.jsonl").read_bytes() == metrics
    assert dumps_of("run/earlier/1") == {"3.jsonl": b"3"} and dumps_of("run").keys() == {"1.jsonl", "2.jsonl"}
    assert [path.read_text() for path in Path("run").glob("*.txt")] == ["2"] and not Path("run/global_step_3").exists()


@pytest.mark.parametrize(
    ("key", "path"), [("model.path", "run/global_step_2/actor/huggingface"), ("data.val_files", "rollouts/1.jsonl")]
)
def test_a_run_does_not_move_its_own_inputs(key, path):
    with pytest.raises(LockstepError, match=f"{key}: {path} belongs to an earlier run"):
        start(AFRESH | {key: path})
    assert Path(path).exists()


def test_evaluations_of_different_steps_add_up_and_one_of_the_same_step_moves_them_aside():
    own = {"trainer.val_only": True, "trainer.default_local_dir": "scores", "trainer.validation_data_dir": "replies"}
    Path("replies").mkdir()
    for step, settings in [(0, {}), (2, {"trainer.resume_from_path": "run/global_step_2"})]:
        start(own | settings).log(StepLog(step, {"a": 1}), [])
        Path(f"replies/{step}.jsonl").write_text("first")
    both = Path("scores/metrics.jsonl").read_text()
    assert both.count("\n") == 2
    start(own)
    assert Path("scores/earlier/1/metrics.jsonl").read_text() == both and not Path("scores/metrics.jsonl").exists()
    assert contents(Path("replies")).keys() == {"earlier/1/0.jsonl", "earlier/1/2.jsonl"}


def test_an_evaluation_stays_out_of_any_trainings_dumps_and_charts():
    start({"trainer.logger": "tensorboard"})
    shutil.rmtree("run/global_step_2")
    shutil.move("run", "renamed")
    for folder, written_in in [("renamed", "renamed-eval"), ("scores", "scores")]:
        config = config_of({"trainer.val_only": True, "trainer.default_local_dir": folder})
        trainer = apart_from_training(config.trainer, start_of(config))
        assert Path(trainer.validation_data_dir).is_relative_to(Path(written_in).absolute())
        assert tensorboard_folder(trainer).parent == Path("tensorboard_log/lockstep/run/eval")


def test_a_copy_of_a_run_does_not_write_over_the_originals_dumps():
    start({})
    Path("rollouts/3.jsonl").write_text("original")
    before = dumps_of("run")
    shutil.copytree("run", "copy")
    start({"trainer.default_local_dir": "copy"})
    Path("rollouts/3.jsonl").write_text("copy")
    assert dumps_of("run") == before


def test_a_linked_step_is_neither_moved_aside_nor_emptied():
    config = config_of({"trainer.max_actor_ckpt_to_keep": 1})
    keeper = Keeper(config.trainer, start_of(config).run_id)
    shutil.move("run/global_step_2", "elsewhere")
    Path("run/global_step_2").symlink_to(Path("elsewhere").absolute())
    with pytest.raises(LockstepError, match="global_step_2 is a link to a step in another folder"):
        start({})
    shutil.copytree("elsewhere", "run/global_step_3")
    keeper.prune(3)
    assert Path("run/global_step_2/actor").is_dir()


def test_a_mistyped_metric_does_not_cost_the_best_step():
    def keeper_by(metric):
        config = config_of({"trainer.keep_best.metric": metric, "trainer.test_freq": 1})
        return Keeper(config.trainer, start_of(config).run_id)

    right = keeper_by("val-core/acc")
    mistyped = keeper_by("val-core/ac")
    shutil.copytree("run/global_step_2", "run/global_step_3")
    right.record(2, Validated({"val-core/acc": 0.5}, only_if_best=True))
    mistyped.prune(3)
    assert Path("run/global_step_2/actor").is_dir()
    right.record(3, Validated({"val-core/acc": 0.6}, only_if_best=True))
    assert not Path("run/global_step_2").exists()
