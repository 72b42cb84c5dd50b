import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings

from tests.support.models import save_tiny_model
from workers.cluster.device import Device, join_group
from workers.cluster.runtime import ray_runtime

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
torch.set_num_threads(1)  # Test files run side by side.


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model of the named architecture, with a tokenizer."""
    root = tmp_path_factory.mktemp("models")

    def folder(name="llama"):
        if not (root / name).exists():
            save_tiny_model(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def device(tmp_path_factory):
    """This process as a pool of one CPU device."""
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    yield Device(torch.device("cpu"), torch.float32, join_group(store, 0, 1, "cpu", dist.default_pg_timeout))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def local_ray():
    with ray_runtime({"runtime_env": {"env_vars": {"PYTHONPATH": str(Path(__file__).parents[1])}}}):
        yield


def pytest_addoption(parser):
    parser.addoption("--engines", action="store_true", help="also test real vLLM and SGLang servers, installing them")


@pytest.fixture(scope="session")
def server_python(request):
    """The interpreter of the named engine's CPU environment."""

    def python(engine):
        if not request.config.getoption("--engines"):
            pytest.skip("needs real vLLM and SGLang servers: scripts/test --engines")
        install = [Path(__file__).parents[1] / "scripts/install_engine", engine, "--cpu"]
        return subprocess.run(install, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    return python
