"""The wheel, installed outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import read_metrics, start_command
from tests.support.doctor import run_doctor, with_result
from trainer import __version__

ROOT = Path(__file__).parents[2]


@pytest.mark.extended
def test_the_wheel_has_every_file_and_runs_a_recipe_from_any_folder(tiny_model, tmp_path):
    """Its environment borrows this one's dependencies, but not its link to the checkout."""
    source, packages = tmp_path / "source", ("configs", "reward", "rollout", "trainer", "workers")
    for name in packages:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source) for path in source.glob("*/**/*") if path.is_file()}
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", tmp_path, source], check=True
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, [installed] = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    install = [*pip, "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")]
    subprocess.run(install, env=os.environ | {"PYTHONPATH": ""}, check=True)  # pip would take the checkout for it.
    (installed / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert not [path for path in files if not (installed / path).exists()]
    assert list(installed.glob("lockstep_rl-*/licenses/LICENSE"))

    (work := tmp_path / "any folder").mkdir()
    options = {"python": python, "PYTHONPATH": ""}
    with start_command(work, {}, "--version", **options) as running:
        assert running.finish().output == f"lockstep-rl {__version__}\n"
    doctor = run_doctor(work, "storage", **options)
    assert doctor.code == 0 and ("storage/rename", "Renaming a folder") in with_result("passed", doctor.output)
    settings = {"model.path": tiny_model(), "trainer.total_training_steps": 2, "trainer.profile_steps": "[2]"}
    settings |= {"actor.skip_zero_advantage": False}
    with start_command(work, settings, "--config-name=recipes/arithmetic_grpo", **options) as running:
        running.finish()
    run = work / "checkpoints/lockstep/arithmetic_grpo"
    metrics = read_metrics(run)[2]
    assert 0 < metrics["perf/mfu/gen"] < 1 and 0 < metrics["perf/shared_token_ratio"] < 1
    assert 0 <= metrics["perf/replica_idle_ratio"] < 1
    assert [path.relative_to(run).parts[1:] for path in run.glob("profile/*/*")] == [
        ("step_2", "trainer-rank0.json.gz")
    ]
    page = (run / "report.html").read_text()
    assert '"last_step":2,' in page and '"uid":"2-' in page and '"uid":"val-' in page
