"""A job on two nodes loses one: all the processes of its namespaces end."""

import pytest

from tests.support.cluster import ADDRESSES, two_nodes
from tests.support.command import assert_same_bits
from tests.support.faults import (
    NEVER,
    hold_at,
    holding_the_write_of,
    release_write,
    saved_step,
    stateful_settings,
    wait_until_held,
)

pytestmark = pytest.mark.slow

LOST = f"Ray has lost the node(s) {ADDRESSES[1]}."
FAILS_TO_DUMP_ONCE = """
import pathlib, sys, time
from configs.errors import LockstepError
from trainer.main_ppo_sync import main
from trainer.recording import Recorder

dump, here = Recorder.dump, pathlib.Path(__file__).parent

def failing(recorder, split, sessions, log):
    if log.step == 3 and not (here / "held").exists():
        (here / "held").touch()
        while not (here / "fail").exists():
            time.sleep(0.05)
        raise LockstepError("That node's disk does not answer.")
    dump(recorder, split, sessions, log)

Recorder.dump = failing
sys.exit(main())
"""


@pytest.fixture(scope="module")
def settings_in(tiny_model):
    return lambda folder: stateful_settings(folder, tiny_model(), steps=5) | {"trainer.nnodes": 2}


@pytest.fixture(scope="module")
def undisturbed(settings_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with two_nodes(folder, cpus=(1, 1)) as cluster:
        cluster.start(settings_in(folder)).finish()
    return folder


def assert_one_restart_from_step_2(output, folder):
    assert LOST in output and "restart 1 of 3" in output and "restart 2 of 3" not in output, output
    assert f"Resumed from {folder}/run/global_step_2." in output and "Traceback" not in output, output


def test_a_spare_node_takes_over_from_one_that_goes_silent_during_a_write(settings_in, undisturbed, tmp_path):
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        hold_at(tmp_path, 5)
        running = cluster.start(settings_in(tmp_path), holding_the_write_of(tmp_path, 4))
        wait_until_held(running, tmp_path)
        running.wait_for((tmp_path / "held-write").exists)
        cluster.add_node()  # Only now, so that the run is not on it.
        cluster.kill_node(1, silently=True)
        release_write(tmp_path), hold_at(tmp_path, NEVER)
        output = running.finish().output
    assert_one_restart_from_step_2(output, tmp_path)
    assert_same_bits(tmp_path, undisturbed)
    assert not list(tmp_path.glob("run/.saving*"))


def test_a_run_waits_for_a_node_that_joins_later(settings_in, undisturbed, tmp_path):
    """The loss first shows as an error that would end any other run."""
    (tmp_path / "launcher.py").write_text(FAILS_TO_DUMP_ONCE)
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        running = cluster.start(settings_in(tmp_path), [tmp_path / "launcher.py"])
        running.wait_for((tmp_path / "held").exists)
        running.wait_for(lambda: saved_step(tmp_path) == 2)
        cluster.kill_node(1)
        (tmp_path / "fail").touch()
        running.wait_for(rf"Waiting for a node in place of {ADDRESSES[1]}, .* needs 2 node.* Ray has 1 node")
        cluster.add_node()
        output = running.finish().output
    assert "The first sign: LockstepError: That node's disk" in output, output
    assert_one_restart_from_step_2(output, tmp_path)
    assert_same_bits(tmp_path, undisturbed)


def test_the_wait_for_a_node_has_a_limit(settings_in, tmp_path):
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        hold_at(tmp_path, 4)
        running = cluster.start(settings_in(tmp_path) | {"trainer.node_timeout": 5})
        wait_until_held(running, tmp_path)
        running.wait_for(lambda: saved_step(tmp_path) == 2)
        cluster.kill_node(1)
        hold_at(tmp_path, NEVER)
        finished = running.finish(check=False)
    finished.assert_refused(LOST, f"trainer.node_timeout=5 s for a node in place of {ADDRESSES[1]}", "needs 2 node(s)")
    assert saved_step(tmp_path) == 2
