import sys

import pytest

from rollout.engines.servers import interpreter
from trainer.doctor.catalog import CHECKS
from trainer.doctor.checks.training import steps
from trainer.doctor.child import run_job
from trainer.doctor.job import Finding, Job, Status
from trainer.doctor.site import Options, Site


@pytest.mark.parametrize(("theirs", "status"), [("2.29.7", Status.PASSED), ("2.30.7", Status.SKIPPED)])
def test_the_nccl_transport_is_skipped_where_the_engine_has_another_version(theirs, status, tmp_path, monkeypatch):
    monkeypatch.setattr(interpreter, "output_of", lambda python, *_: "2.29.7" if python == sys.executable else theirs)
    monkeypatch.setattr(steps, "check_step", lambda job: job.report(Finding(Status.PASSED, "the step", "")))
    [check] = [check for check in CHECKS if check.name == "sglang/nccl"]
    site = Site(Options("cuda", None, {"sglang": "/engine/python"}, None, None, None, 60), tmp_path)
    run_job(job := Job(check, site, tmp_path))
    [finding] = job.reported()
    assert finding.status == status and (status == Status.PASSED or "/engine/python has 2.30.7" in finding.detail)
