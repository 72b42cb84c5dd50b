"""The real command, with its ranks held in the middle of a checkpoint's files."""

import signal

import pytest
import torch

from tests.support.command import assert_same_bits, read_tensors, run_command, start_command
from tests.support.faults import (
    NEVER,
    hold_at,
    holding_the_write_of,
    release_write,
    saved_step,
    signal_group,
    stateful_settings,
    wait_until_held,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings_in(tiny_model):
    return lambda folder: stateful_settings(folder, tiny_model()) | {"trainer.n_gpus_per_node": 2}


@pytest.fixture(scope="module")
def undisturbed(settings_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    run_command(folder, settings_in(folder))
    return folder


def state_of(folder, step):
    return {
        path.parts[-3:-1]: read_tensors(path.parent) for path in folder.glob(f"run/global_step_{step}/*/*/.metadata")
    }


def wait_until_a_step_ahead_of_the_write(running, folder, step):
    running.wait_for((folder / "held-write").exists)
    running.wait_for(f"step:{step + 1} ")
    assert not (folder / f"run/global_step_{step}").exists() and list(folder.glob("run/.saving*/*/model/*.distcp"))


def test_training_goes_on_during_a_write_and_a_kill_loses_only_that_save(settings_in, undisturbed, tmp_path):
    settings = settings_in(tmp_path)
    with start_command(tmp_path, settings, launcher=holding_the_write_of(tmp_path, 2)) as first:
        wait_until_a_step_ahead_of_the_write(first, tmp_path, 2)
        holding_the_write_of(tmp_path, 4)
        wait_until_a_step_ahead_of_the_write(first, tmp_path, 4)
        first.process.kill()
        first.finish(check=False)
    assert saved_step(tmp_path) == 2
    torch.testing.assert_close(state_of(tmp_path, 2), state_of(undisturbed, 2), atol=0, rtol=0)

    with start_command(tmp_path, settings, launcher=holding_the_write_of(tmp_path, 4)) as second:
        wait_until_a_step_ahead_of_the_write(second, tmp_path, 4)
        second.processes("ray::DeviceHost")[0].kill()
        second.wait_for("restart 1 of 3")
        holding_the_write_of(tmp_path, 6)
        second.wait_for("step:6 ")
        assert saved_step(tmp_path) == 4 and "Done." not in second.output
        release_write(tmp_path)
        assert second.finish().output.count(f"Resumed from {tmp_path}/run/global_step_2.") == 2
    assert_same_bits(tmp_path, undisturbed)
    assert (tmp_path / "run/global_step_6/validation.json").exists() and not list(tmp_path.glob("run/.saving*"))


def test_a_signal_waits_for_the_write_and_a_write_that_hangs_ends_the_run(settings_in, undisturbed, tmp_path):
    settings = settings_in(tmp_path)
    hold_at(tmp_path, 4)
    launcher = holding_the_write_of(tmp_path, 2)
    with start_command(tmp_path, settings | {"trainer.stall_seconds": 2}, launcher=launcher) as first:
        wait_until_held(first, tmp_path)
        signal_group(first, signal.SIGTERM)
        first.wait_for(r"Waiting for \S+global_step_2, for \d+ s so far, on the actor's rank 0, 1 and the critic's")
        release_write(tmp_path)
        assert (first.finish(check=False).code, saved_step(tmp_path)) == (143, 3)
    torch.testing.assert_close(state_of(tmp_path, 2), state_of(undisturbed, 2), atol=0, rtol=0)

    hold_at(tmp_path, NEVER)
    launcher = holding_the_write_of(tmp_path, 4)
    hung = run_command(tmp_path, settings | {"trainer.save_timeout": 5}, launcher=launcher, check=False)
    hung.assert_refused("Cannot save", "global_step_3 is whole", "trainer.save_timeout=5 s", "the actor's rank 0, 1")
    assert saved_step(tmp_path) == 3
