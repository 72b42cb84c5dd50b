import contextlib
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings

import trainer
from configs import secrets
from configs.schema import ActorRolloutRefConfig, RayConfig, TrainerConfig
from configs.user_code import UserCode
from tests.support.models import save_reward_model, save_tiny_model
from tests.support.vision import save_tiny_vlm
from trainer.run import entry
from trainer.run.import_guard import WORKER_HOOK
from workers.cluster.actors import actors_of_a_run
from workers.cluster.devices.device import Device, join_group

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
# So that workers can import the tests' helpers, and do not spin while they wait for each other.
os.environ.update(PYTHONPATH=str(Path(__file__).parents[1]), OMP_WAIT_POLICY="PASSIVE")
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
def tiny_vlm(tmp_path_factory):
    """The folder of a tiny random vision-language model of the named type, with its processor."""
    root = tmp_path_factory.mktemp("vlms")

    def folder(name):
        if not (root / name).exists():
            save_tiny_vlm(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    """The folder of a tiny random reward model of the named kind."""
    root = tmp_path_factory.mktemp("reward_models")

    def folder(kind):
        if not (root / kind).exists():
            save_reward_model(kind, root / kind)
        return root / kind

    return folder


@pytest.fixture(scope="session")
def device(tmp_path_factory):
    """This process as a pool of one CPU device."""
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    yield Device(torch.device("cpu"), torch.float32, join_group(store, 0, 1, "cpu", dist.default_pg_timeout))
    dist.destroy_process_group()


@pytest.fixture(scope="session", autouse=True)
def warm():
    """The runs of this process share one Ray and its device processes, which the first of them starts."""
    with trainer.warm_workers():
        yield


@pytest.fixture(scope="module")
def local_ray(warm):
    """That Ray, for tests of single parts. It gives the lodging, whose pools are warm too."""
    [lodging] = entry._warm
    with lodging.runtime(RayConfig().ray_init), actors_of_a_run(WORKER_HOOK, {}):
        yield lodging


@pytest.fixture(scope="module")
def cpu_pool(local_ray):
    """A connected pool of that many CPU devices. It is cleared after the module, and stays warm."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def pool(size):
            config = TrainerConfig(device="cpu", precision="fp32", n_gpus_per_node=size)
            timeout = ActorRolloutRefConfig().nccl_timeout
            started = stack.enter_context(local_ray.pool(config, timeout, taken=sum(sizes)))
            started.connect()
            sizes.append(size)
            return started

        sizes = []
        yield pool


@pytest.fixture
def user_code():
    """What the test imports through it, and what that registers, is forgotten afterwards."""
    with UserCode.given().in_use() as code:
        yield code


@pytest.fixture(scope="session")
def bubblewrap():
    """Asks bwrap itself, so that a fault in our sandbox fails a test and does not skip it."""
    probe = ["bwrap", "--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    if not shutil.which("bwrap") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs bubblewrap, and permission to make user namespaces")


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


@pytest.fixture(autouse=True)
def no_credentials_of_earlier_tests():
    secrets.forget_watched()
