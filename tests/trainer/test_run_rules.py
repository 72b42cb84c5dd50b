"""When a run saves, when skipped updates stop it, and what tells its models apart."""

import resource
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from configs.errors import LockstepError
from tests.support.sessions import config_with
from trainer.checkpoints.identity.weight_digest import adapter_digest, model_digest
from trainer.run.skipped_updates import SkipWatch
from trainer.step_log import StepLog

SKIPPED = {"critic/skipped_updates": 2}
SKIPPED_OR_ZERO = {"critic/skipped_updates": 1, "critic/grad_norm": 0.0}
PARTLY_SKIPPED = {"critic/skipped_updates": 1, "critic/grad_norm": 0.5}
NO_ADVANTAGE = {"critic/skipped_updates": 0, "critic/grad_norm": 0.0}


@pytest.mark.parametrize(
    ("settings", "saves", "minutes"),
    [
        ({}, True, 30),
        ({"save_freq": 5}, True, 30),
        ({"save_interval_minutes": None}, True, None),
        ({"save_freq": -1}, False, None),
        ({"save_freq": False}, False, None),
        ({"save_freq": -1, "save_interval_minutes": 5}, True, 5),
    ],
    ids=str,
)
def test_only_the_user_turns_saving_off(settings, saves, minutes):
    trainer = config_with({f"trainer.{key}": value for key, value in settings.items()}).trainer
    assert (trainer.saves, trainer.minutes_between_saves) == (saves, minutes)


@pytest.mark.parametrize(
    ("steps", "last_step"),
    [
        ([SKIPPED] * 3, 100),
        ([SKIPPED, SKIPPED, PARTLY_SKIPPED, SKIPPED, SKIPPED, SKIPPED], 100),
        ([SKIPPED, NO_ADVANTAGE, NO_ADVANTAGE, NO_ADVANTAGE, SKIPPED_OR_ZERO, SKIPPED], 100),
        ([SKIPPED] * 2, 2),
    ],
)
def test_skipped_updates_stop_the_run_at_the_last_of_these_steps(steps, last_step):
    watch = SkipWatch(3, last_step, {})
    for step, metrics in enumerate(steps[:-1], 1):
        watch.count(StepLog(step, metrics))
        watch.check(step)
    watch.count(StepLog(len(steps), steps[-1]))
    with pytest.raises(LockstepError, match=f"Step {len(steps)}: the critic has learnt nothing"):
        watch.check(len(steps))


@pytest.mark.parametrize(("metrics", "fails"), [(SKIPPED, True), (NO_ADVANTAGE, False), (PARTLY_SKIPPED, False)])
def test_a_resumed_run_that_is_over_the_limit_stops_at_its_next_skipped_step(metrics, fails):
    watch = SkipWatch(3, 100, {"critic": 3})
    watch.count(StepLog(4, metrics))
    assert watch.has_failed(4) == fails


def test_a_digest_follows_the_values_and_not_their_files(tiny_model, tmp_path):
    tensors = {name: each.bfloat16() for name, each in load_file(tiny_model() / "model.safetensors").items()}
    for name in ("narrow", "wide", "pickled"):
        (tmp_path / name).mkdir()
    save_file(tensors, tmp_path / "narrow/model.safetensors")
    save_file({name: each.float() for name, each in tensors.items()}, tmp_path / "wide/model.safetensors")
    torch.save(tensors, tmp_path / "pickled/pytorch_model.bin")
    [digest] = {model_digest(str(folder), may_download=False) for folder in tmp_path.iterdir()}
    assert digest and digest != model_digest(str(tiny_model()), may_download=False)
    shutil.move(tmp_path / "wide/model.safetensors", tmp_path / "wide/adapter_model.safetensors")
    assert adapter_digest(str(tmp_path / "wide"), may_download=False) == digest
    assert model_digest(str(tmp_path / "wide"), may_download=False) is None


def test_a_digest_reads_little_of_a_large_model(tmp_path):
    """The file is sparse."""
    size = 2**31
    header = b'{"weight":{"dtype":"BF16","shape":[%d,1024],"data_offsets":[0,%d]}}' % (size // 2048, size)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write((128).to_bytes(8, "little") + header.ljust(128))
        file.truncate(136 + size)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert model_digest(str(tmp_path), may_download=False)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 5000
