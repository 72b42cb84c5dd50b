"""The findings that only a GPU gives, on made-up readings and logs."""

import math
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from configs.schema import RolloutConfig
from trainer.doctor.checks.training import engine
from trainer.doctor.checks.training.fast_parts import fast_part_findings
from trainer.doctor.job import Status
from workers.checks.verdict import Part, Verdict

GIB = 2**30


def run_with(rollout, **parts):
    return SimpleNamespace(rollout=rollout, **parts)


@pytest.mark.parametrize(("released", "status"), [(38, Status.PASSED), (2, Status.FAILED)])
def test_a_sleeping_server_must_give_back_most_of_its_share(released, status, monkeypatch):
    free = [35 * GIB]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free[-1], 80 * GIB))
    monkeypatch.setattr(engine, "_RELEASE_SECONDS", 0)
    devices = SimpleNamespace(call=lambda function: [function(SimpleNamespace(release_memory=lambda: None))])
    trainer = run_with(
        RolloutConfig(name="vllm"),
        roles=SimpleNamespace(actor=SimpleNamespace(pool=SimpleNamespace(devices=devices, device_type="cuda"))),
        engine=SimpleNamespace(sleep=lambda: free.append(free[-1] + released * GIB)),
    )
    finding = next(engine.sleep_findings(trainer))
    assert finding.status == status and finding.detail.startswith(f"{released * 1024:,}.0 MiB, of about 40,960.0")


@pytest.mark.parametrize(
    ("name", "log", "status"),
    [
        ("vllm", "INFO Graph capturing finished in 3 secs, took 0.10 GiB", Status.PASSED),
        ("vllm", "WARNING Skipping CUDA graph capture.", Status.FAILED),
        ("sglang", "Capture target decode CUDA graph end. bs=[1]", Status.PASSED),
        ("sglang", "Capture target decode CUDA graph begin.", Status.FAILED),
    ],
)
def test_a_server_must_have_captured_its_graphs(name, log, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run/servers").mkdir(parents=True)
    (tmp_path / f"run/servers/{name}-0.log").write_text(log)
    [finding] = engine.graph_findings(run_with(RolloutConfig(name=name)))
    assert finding.status == status


def test_each_kind_of_gpu_shows_its_worst_verdict_on_a_part():
    verdicts = [
        Verdict(Part.TREE_KERNEL, "H100", 1e-3),
        Verdict(Part.TREE_KERNEL, "A10", 5e-3),
        Verdict(Part.TREE_KERNEL, "H100", 4e-3),
        Verdict(Part.TREE_KERNEL, "A10", math.nan, "it raised OutOfResources"),
    ]
    actor = SimpleNamespace(fast_paths=SimpleNamespace(packing=True), pool=SimpleNamespace(device_type="cuda"))
    findings = list(fast_part_findings(SimpleNamespace(actor=actor, checks=SimpleNamespace(verdicts=verdicts))))
    assert [(finding.status, finding.detail) for finding in findings if finding.subject == "Tree attention"] == [
        (Status.PASSED, "relative error 4.0e-03 on H100"),
        (Status.FELL_BACK, "to SDPA per tree node, since on A10 it raised OutOfResources"),
    ]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vllm", "Graph capturing finished in"),
        ("vllm", "Using V2 Model Runner"),
        ("sglang", "Capture {capture_name} {graph_backend[model_runner.device]} end."),
        ("sglang", 'capture_name = f"{role} decode"'),
    ],
)
def test_the_engines_still_log_what_is_looked_for(name, text, server_python):
    [source] = Path(server_python(name)).parents[1].glob(f"lib/*/site-packages/{name}")
    subprocess.run(["grep", "--recursive", "--quiet", "--fixed-strings", "--include=*.py", text, source], check=True)
