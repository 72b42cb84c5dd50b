"""Checks in their own processes. A script in place of an engine's interpreter plays the fault."""

import dataclasses
import time

import psutil

from tests.support.doctor import site_with, write_program
from trainer.doctor.job import Check, Finding, Job, Status
from trainer.doctor.process import CheckProcess
from trainer.doctor.schedule import run_checks

CHECK = Check("first", "Versions", "versions:check_engine_versions", devices=1, engine="vllm")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_check_that_hangs_is_ended_with_all_that_it_started_and_keeps_its_findings(tmp_path, monkeypatch):
    python = write_program(tmp_path / "python", f"echo $$ >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; sleep 999")
    job = Job(CHECK, site_with(engine_pythons={"vllm": str(python)}), tmp_path / "job")
    process = CheckProcess(job, None)
    job.report(earlier := Finding(Status.PASSED, "Earlier", "fine"))
    while not (tmp_path / "pid").exists():
        assert process.outcome() is None
        time.sleep(0.1)
    later = time.monotonic() + 601
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later)
        outcome = process.outcome()
    assert outcome.findings == [earlier, Finding(Status.FAILED, "Versions", "no end after 600 s (--timeout)")]
    deadline = time.monotonic() + 60
    while not is_gone(int((tmp_path / "pid").read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_checks_see_only_their_own_gpus_and_one_that_crashes_gives_them_back(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-7,9")
    source = '[ "$CUDA_VISIBLE_DEVICES" = 5 ] && kill -KILL $PPID; echo "vllm $CUDA_VISIBLE_DEVICES"'
    site = site_with(("cuda", 1, 2), engine_pythons={"vllm": str(write_program(tmp_path / "python", source))})
    checks = [CHECK, dataclasses.replace(CHECK, name="second"), dataclasses.replace(CHECK, name="both", devices=2)]
    found = {outcome.check.name: outcome.findings[0] for outcome in run_checks(checks, site, tmp_path)}
    assert found["first"] == Finding(Status.FAILED, "Versions", "its process ended with code -9")
    assert found["second"].detail == "vllm GPU-7"
    assert found["both"].detail in ("vllm 5,GPU-7", "vllm GPU-7,5")
