"""A job on two nodes loses one: all the processes of its namespaces end."""

import re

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
MAY_FAIL = """
def may_fail(folder, **arguments):
    score = gated(folder, **arguments)
    if pathlib.Path(folder, "fail").exists():
        raise ConnectionError("the grader on that node does not answer")
    return score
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
    """The loss first shows as an error of the reward's, which would end any other run."""
    settings = settings_in(tmp_path) | {"reward.custom_reward_function.name": "may_fail"}
    with (tmp_path / "my_reward.py").open("a") as file:
        file.write(MAY_FAIL)
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        hold_at(tmp_path, 3)
        running = cluster.start(settings)
        wait_until_held(running, tmp_path)
        running.wait_for(lambda: saved_step(tmp_path) == 2)
        cluster.kill_node(1)
        (tmp_path / "fail").touch(), hold_at(tmp_path, NEVER)
        running.wait_for(rf"Waiting for a node in place of {ADDRESSES[1]}, .* needs 2 node.* Ray has 1 node")
        (tmp_path / "fail").unlink()
        cluster.add_node()
        output = running.finish().output
    assert re.search("The first sign: .*the grader on that node", output), output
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
