"""A run with every kind of state, which a test can hold in the middle of a step."""

import os
import signal

from tests.support.command import REWARD, toy_settings, write_rows

GATE = """
import pathlib, time

def gated(folder, **arguments):
    hold, metrics = pathlib.Path(folder, "hold"), pathlib.Path(folder, "run/metrics.jsonl")
    while hold.exists() and metrics.exists() and metrics.read_text().count("\\n") >= int(hold.read_text()):
        pathlib.Path(folder, "held").touch()
        time.sleep(0.05)
    return compute_score(**arguments)
"""
NEVER = 10**6

# The ranks stop in the middle of their files, in the step that `hold-write` names, for as long as that file exists.
_HOLDS_WRITES = """
import contextlib, pathlib, sys, time
from trainer.checkpoints.saving import Saver
from trainer.main_ppo_sync import main
from workers.training.snapshot import Snapshot

hold, save = pathlib.Path({folder!r}, "hold-write"), Saver.save

def is_held(step):
    with contextlib.suppress(FileNotFoundError):
        return hold.read_text() == str(step)

def write_slowly(step):
    def write(snapshot):
        optimizer = snapshot._parts[-1]
        real = optimizer.write
        def held():
            while is_held(step):
                hold.with_name("held-write").touch()
                time.sleep(0.05)
            return real()
        optimizer.write = held
        return snapshot.write()
    return write

def save_slowly(saver, progress, *args, **options):
    Snapshot.write = write_slowly(progress.step)  # Only here. The ranks' class stays as it is.
    save(saver, progress, *args, **options)

Saver.save = save_slowly
sys.exit(main())
"""


def stateful_settings(folder, model, steps=6):
    """PPO with a schedule, an adaptive KL coefficient and validation, over several epochs."""
    settings = toy_settings(folder, model, rows=5)
    (folder / "my_reward.py").write_text(REWARD + GATE)
    return settings | {
        "reward.custom_reward_function.name": "gated",
        "reward.custom_reward_function.reward_kwargs.folder": folder,
        "reward.num_workers": 1,
        "data.train_batch_size": 2,
        "data.val_files": write_rows(folder / "val.jsonl", 2),
        "actor.optim.lr": 1e-2,
        "actor.optim.lr_scheduler_type": "cosine",
        "algorithm.use_kl_in_reward": True,
        "algorithm.kl_ctrl.type": "adaptive",
        "algorithm.kl_ctrl.horizon": 60,
        "trainer.total_epochs": steps,
        "trainer.total_training_steps": steps,
        "trainer.test_freq": 3,
        "trainer.save_freq": 2,
        "trainer.validation_data_dir": folder / "validation",
    }


def hold_at(folder, step):
    """The run will wait in that step's scoring. Any earlier hold ends."""
    (folder / "next").write_text(str(step))
    (folder / "next").replace(folder / "hold")


def wait_until_held(running, folder):
    def is_due():
        metrics = folder / "run/metrics.jsonl"
        return metrics.exists() and metrics.read_text().count("\n") >= int((folder / "hold").read_text())

    running.wait_for(is_due)
    (folder / "held").unlink(missing_ok=True)
    running.wait_for((folder / "held").exists)


def holding_the_write_of(folder, step):
    """A launcher. `release_write` ends the hold."""
    (folder / "hold-write").write_text(str(step))
    (folder / "held-write").unlink(missing_ok=True)
    (folder / "holds_writes.py").write_text(_HOLDS_WRITES.format(folder=str(folder)))
    return (str(folder / "holds_writes.py"),)


def release_write(folder):
    (folder / "hold-write").unlink()


def saved_step(folder):
    marker = folder / "run/latest_checkpointed_iteration.txt"
    return int(marker.read_text()) if marker.exists() else None


def signal_group(running, number=signal.SIGINT):
    """As a terminal or a scheduler sends it."""
    os.killpg(running.process.pid, number)
