"""docker/Dockerfile: what can be seen without a build, and a build of the cpu flavor."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.utils import canonicalize_name

from tests.support.images import ROOT, Buildah
from tests.support.sessions import overrides
from trainer import __version__

STEPS = re.sub(r"\s*\\\n\s*", " ", (ROOT / "docker/Dockerfile").read_text()).splitlines()


def place_of(text):
    [place] = [place for place, step in enumerate(STEPS) if step.startswith("RUN") and text in step]
    return place


def copies_before(place):
    """Each file or folder of the checkout, and where it goes."""
    for step in STEPS[:place]:
        if step.startswith("COPY"):
            *sources, target = step.split()[1:]
            yield from ((source, target) for source in sources)


def pins(*texts):
    found = re.findall(r"(?m)^([\w.-]+)==([^+\s]+)", "\n".join(texts))
    return {canonicalize_name(name): version for name, version in found}


def trainers_pins():
    return pins((ROOT / "constraints.txt").read_text(), (ROOT / "docker/constraints.txt").read_text())


def test_the_files_that_come_before_the_source_make_a_package_with_its_version_and_licence(tmp_path):
    admitted = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    for source, target in copies_before(place_of('".[openai]"')):
        assert source.split("/")[0] in admitted
        if (ROOT / source).is_file():
            (tmp_path / target).mkdir(exist_ok=True)
            shutil.copy(ROOT / source, tmp_path / target)
    (tmp_path / "README.md").touch()
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "."]
    subprocess.run(build, cwd=tmp_path, check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert f"lockstep_rl-{__version__}.dist-info/licenses/LICENSE" in zipfile.ZipFile(wheel).namelist()


def test_an_engines_environment_gets_flashinfers_kernels_after_its_own_packages():
    assert place_of('"/opt/engines/$FLAVOR/bin/python" -m flashinfer download-kernels') > place_of("--requirement")


@pytest.fixture
def buildah(tmp_path):
    yield Buildah(tmp_path)
    shutil.rmtree(tmp_path)  # Several GB.


@pytest.mark.slow
def test_the_cpu_image_builds_and_trains_as_its_own_user(buildah, tiny_model):
    buildah.make_base()
    container = buildah("from", "--pull-never", buildah.build("cpu"))

    def inside(*command):
        return buildah("run", container, "--", *command)

    assert inside("id", "--user") == "10001"
    assert inside("cat", "/opt/lockstep/LICENSE") == (ROOT / "LICENSE").read_text().strip()
    inside("python", "-c", "import datasets")
    installed = pins(inside("python", "-m", "pip", "freeze", "--exclude-editable"))
    assert "torch" in installed and installed.items() <= trainers_pins().items()

    buildah("copy", "--chown=10001:10001", container, tiny_model(), "/model")
    settings = {"model.path": "/model", "trainer.total_training_steps": 1, "data.val_max_samples": 2}
    settings |= {"actor.skip_zero_advantage": False, "actor.entropy_coeff": 0.01}
    inside("python", "-m", "trainer.main_ppo_sync", "--config-name=recipes/arithmetic_grpo", *overrides(settings))
    last = json.loads(inside("tail", "--lines=1", "checkpoints/lockstep/arithmetic_grpo/metrics.jsonl"))
    assert last["step"] == 1 and last["data"]["actor/grad_norm"] > 0
