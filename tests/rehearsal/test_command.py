"""`.ci/run` runs `scripts/rehearse_gpu --quick` itself."""

import subprocess
import sys

import pytest

from scripts.rehearsal import __main__ as command
from scripts.rehearsal import triton_setup
from scripts.rehearsal.parts import PARTS, ROOT, Part


def test_an_unknown_part_is_refused_with_the_choices(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rehearse_gpu", "kernel"])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert "no part 'kernel'. Choose from arithmetic, graphs, kernels" in capsys.readouterr().err


def test_a_part_that_crashes_fails_the_command(monkeypatch):
    monkeypatch.setitem(PARTS, "missing", Part("it has no module"))
    monkeypatch.setattr(sys, "argv", ["rehearse_gpu", "missing"])
    with pytest.raises(SystemExit, match="failed in: missing"):
        command.main()


def test_triton_is_not_installed_again(monkeypatch, tmp_path):
    folder = tmp_path / f"{triton_setup.VERSION}-{sys.implementation.cache_tag}"
    folder.mkdir()
    monkeypatch.setenv("LOCKSTEP_TRITON", str(tmp_path))
    monkeypatch.setitem(sys.modules, "triton", None)  # Torch's CUDA build brings its own.
    assert triton_setup.triton_path() == [str(folder)]
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_the_whole_rehearsal_finds_no_fault():
    ran = subprocess.run([ROOT / "scripts/rehearse_gpu"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert {line.split()[1] for line in ran.stdout.splitlines() if line.startswith("ok")} == set(PARTS)
    # It would be 54 KiB if the compiler were not told of the inputs' alignment, and then every figure were too low.
    assert "sm_80, heads of 256, bfloat16: forward 150 KiB" in ran.stdout
