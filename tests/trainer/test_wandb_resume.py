"""wandb's real client, when a resume repeats steps that the server already has."""

import pytest
import wandb

from configs.schema import TrainerConfig
from tests.support.command import read_wandb, wandb_history
from tests.support.wandb_server import wandb_server
from trainer.step_log import StepLog
from trainer.tracking.metrics_file import MetricsFile
from trainer.tracking.wandb_tracker import WandbTracker


@pytest.fixture
def server(monkeypatch, tmp_path):
    """It has steps 1 to 4 of a run that was killed, and takes it to be alive."""
    with wandb_server() as running:
        running.histories["run"] = [{"_step": step, "training/global_step": step, "a": "old"} for step in (1, 2, 3, 4)]
        running.is_alive = True
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": running.url, "WANDB_API_KEY": "0" * 40}
        for name, value in {**online, "WANDB_CONSOLE": "off", "HOME": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        wandb.teardown()  # It reads the environment once.
        yield running
        wandb.teardown()


def resume(folder, *steps, metrics=None, **settings):
    tracker = WandbTracker(TrainerConfig(default_local_dir=str(folder), **settings), {}, "run")
    for step in steps:
        tracker.log(StepLog(step, metrics or {"a": "new"}), [])
    tracker.close(failed=False)


def rows(server):
    return [(row["_step"], row["training/global_step"], row["a"]) for row in server.histories["run"]]


def test_repeated_steps_replace_the_old_ones(server, tmp_path):
    resume(tmp_path, 3, 4, 5)
    assert rows(server) == [(1, 1, "old"), (2, 2, "old"), (3, 3, "new"), (4, 4, "new"), (5, 5, "new")]


def test_where_a_rewind_is_refused_nothing_is_lost_then_or_later(server, tmp_path, caplog):
    server.allows_rewind = False
    resume(tmp_path, 3, 4, 5)
    assert rows(server)[3:] == [(4, 4, "old"), (5, 3, "new"), (6, 4, "new"), (7, 5, "new")]
    assert "cannot rewind this run" in caplog.text and "training/global_step" in server.configs["run"]
    server.allows_rewind = True
    resume(tmp_path, 6)
    assert rows(server)[6:] == [(7, 5, "new"), (8, 6, "new")] and server.rewinds == [2]


@pytest.mark.slow
def test_a_validation_of_the_saved_step_joins_its_metrics(server, tmp_path):
    MetricsFile(tmp_path, {}, 0, append_only=False).log(StepLog(4, {"a": 7}), [])
    resume(tmp_path, 4, metrics={"val": 1})
    assert rows(server)[2:] == [(3, 3, "old"), (4, 4, 7)] and server.histories["run"][-1]["val"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "settings", "added"),
    [(5, {}, [(5, 5, "new")]), (1, {}, [(5, 1, "new")]), (3, {"val_only": True}, [])],
    ids=["no step repeats", "a fresh start", "an evaluation"],
)
def test_only_a_resume_that_repeats_steps_rewinds(step, settings, added, server, tmp_path):
    resume(tmp_path, step, **settings)
    assert server.rewinds == [] and rows(server)[4:] == added
    assert sum(map(len, server.histories.values())) == 5


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_resume_without_a_server(mode, server, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", mode)
    resume(tmp_path, 3, 4)
    assert "wandb failed" not in caplog.text and "did not start" not in caplog.text
    assert mode == "disabled" or list(wandb_history(read_wandb(tmp_path))) == [3, 4]
