"""Two checkouts share one environment, which has the first installed."""

import shutil

import pytest

from tests.support.cluster import two_nodes
from tests.support.command import run_command, toy_settings
from workers.cluster.installation import ROOT

ASK_A_WORKER = """
import ray
from trainer.run.import_guard import WORKER_HOOK
from workers.cluster.actors import actors_of_a_run, worker_options
from workers.cluster.runtime import ray_runtime

def where():
    import trainer, workers
    return f"The worker has {trainer.__path__[0]} and {workers.__path__[0]}."

with ray_runtime({}), actors_of_a_run(WORKER_HOOK, {}):
    print(ray.get(ray.remote(where).options(**worker_options()).remote()))
"""


def copy_checkout(folder):
    for package in ("configs", "reward", "rollout", "trainer", "workers"):
        shutil.copytree(ROOT / package, folder / package)
    shutil.copy(ROOT / "pyproject.toml", folder)


def test_local_workers_run_the_drivers_checkout(tmp_path):
    copy_checkout(tmp_path)
    output = run_command(tmp_path, {}, launcher=("-c", ASK_A_WORKER), PYTHONPATH="").output
    assert f"The worker has {tmp_path}/trainer and {tmp_path}/workers." in output


@pytest.mark.slow
def test_a_cluster_with_other_source_than_the_drivers_is_refused(tiny_model, tmp_path):
    copy_checkout(tmp_path / "work")
    with (tmp_path / "work/workers/training/losses.py").open("a") as file:
        file.write("CHANGED = True\n")
    settings = toy_settings(tmp_path, tiny_model()) | {"trainer.nnodes": 2, "trainer.total_training_steps": 1}
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        job = cluster.submit(settings)
    assert job.code and "another version of Lockstep" in job.output, job.output
    assert f"{ROOT}/workers/training/losses.py on " in job.output and "step:1" not in job.output
