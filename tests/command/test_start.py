"""What a run starts before its first step, and in which order."""

import gc
import re
import subprocess
import sys
import weakref

import psutil
import pytest

from configs.schema import ModelConfig
from tests.support.command import read_metrics, run_command, toy_settings
from workers.checks.startup import _check_architecture
from workers.model.loading import open_language_model

NOTES_POOLS = """
import sys
from trainer.main_ppo_sync import main
from workers.cluster.pool import Pool

def noting(pool, *args, start=Pool.__init__, **options):
    print("a pool starts, with torch:", "torch" in sys.modules)
    start(pool, *args, **options)

Pool.__init__ = noting
sys.exit(main())
"""


def test_what_starts_the_devices_imports_no_torch():
    program = "import sys, trainer.run.entry, trainer.run.ray_start; print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_a_private_ray_runs_only_two_python_processes_of_its_own(local_ray):
    [raylet] = [each for each in psutil.Process().children() if each.name() == "raylet"]
    services = [*psutil.Process().children(), *raylet.children()]
    commands = [" ".join(each.cmdline()[:3]) for each in services if each.status() != psutil.STATUS_ZOMBIE]
    found = [name for each in commands for name in re.findall(r"\w*(?:monitor|dashboard|agent)\b", each, re.I)]
    assert sorted(found) == ["RuntimeEnvAgent", "log_monitor"]


def test_the_model_of_the_architectures_check_is_freed(tiny_model, device):
    models = []

    def open_and_note(settings, key):
        opened = open_language_model(settings, key)
        models.extend(map(weakref.ref, opened.model.modules()))
        return opened

    gc.disable()  # In a worker, full collections are rare.
    try:
        _check_architecture(device, open_and_note, ModelConfig(path=str(tiny_model())), "model.path", 100)
        assert models and not any(each() for each in models)
    finally:
        gc.enable()


@pytest.mark.slow
def test_the_run_trains_on_devices_that_started_before_the_driver_imported_torch(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model()) | {"trainer.total_training_steps": 1}
    output = run_command(tmp_path, settings, launcher=("-c", NOTES_POOLS)).output
    assert re.findall(r"a pool starts, with torch: (\w+)", output) == ["False"]
    assert list(read_metrics(tmp_path / "run")) == [1]


@pytest.mark.slow
def test_a_mistake_in_the_inputs_is_named_before_one_in_the_pool_and_ends_ray(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model()) | {"data.train_batch_size": 50}
    for pool in ({}, {"ray_kwargs.ray_init.num_cpus": 1, "trainer.n_gpus_per_node": 2}):
        output = run_command(tmp_path, settings | pool, check=False).output
        assert "there are 5 training rows" in output and "Traceback" not in output and "The pool needs" not in output
