"""Which checks run, on which devices, and how they are shown."""

import pytest

from configs.compose import load_config
from configs.errors import LockstepError
from tests.support.doctor import findings_in, site_with, write_program
from trainer.doctor.arguments import parse_arguments
from trainer.doctor.catalog import CHECKS, why_skipped
from trainer.doctor.checks.devices import choose_devices, describe_machine
from trainer.doctor.checks.training.task import overrides
from trainer.doctor.job import Finding, Job, Outcome, Status
from trainer.doctor.site import Devices
from trainer.doctor.table import render

BY_NAME = {check.name: check for check in CHECKS}
BOTH_ENGINES = {"vllm": "/a b/it's,=[odd]/python", "sglang": "/python"}


def chosen(*words):
    return [check.name for check in parse_arguments(words)[1]]


def test_checks_are_picked_by_name_or_by_either_side_of_it():
    assert chosen("sandbox", "layouts/tp2") == ["sandbox", "layouts/tp2"]
    assert chosen("storage") == ["storage/rename", "storage/shared"]
    assert chosen("pools", "--skip", "sglang", "--skip=resume") == ["embedded/pools", "vllm/pools"]
    assert chosen() == list(BY_NAME)[2:] and len(BY_NAME) == len(CHECKS)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["layout"], "No check is named 'layout'. --list"),
        (["--skip=tp3"], "No check is named 'tp3'"),
        (["--devices=0"], "--devices must be at least 1"),
        (["--timeout=nan"], "--timeout must be"),
        (["--storage=absent"], "absent is not a folder"),
    ],
)
def test_bad_arguments_are_refused(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(words)
    assert message in capsys.readouterr().err


def test_an_engines_interpreter_is_made_absolute_and_stays_in_its_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "python").symlink_to("/bin/sh")
    assert parse_arguments(["--vllm-python=./python"])[0].engine_pythons["vllm"] == str(tmp_path / "python")


def test_installed_engines_are_found_only_for_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_ENGINES", str(tmp_path))
    (tmp_path / "sglang/bin").mkdir(parents=True)
    python = write_program(tmp_path / "sglang/bin/python", "")
    assert site_with(("cuda", 1, 1)).engine_python("sglang") == str(python)
    assert site_with(("cpu", 1, 1)).engine_python("sglang") is None


@pytest.mark.parametrize(
    ("name", "site", "reason"),
    [
        ("vllm/graphs", site_with(engine_pythons=BOTH_ENGINES), "needs a GPU"),
        ("vllm/nccl", site_with(("cuda", 1, 1), engine_pythons=BOTH_ENGINES), "needs 2 devices, has 1"),
        ("sglang/step", site_with(), "sglang was not found: give --sglang-python"),
        ("layouts/cluster", site_with(), "needs a cluster: give --address"),
        ("embedded/step", site_with(address="auto"), "needs a folder that all nodes share: give --storage"),
        ("embedded/step", site_with(("cpu", 0, 0)), "no device was found"),
        ("collectives", site_with(("cuda", 2, 1), address="auto"), None),
    ],
)
def test_what_cannot_run_has_a_reason(name, site, reason):
    assert why_skipped(BY_NAME[name], site) == reason


@pytest.mark.parametrize("check", [check for check in CHECKS if "training" in check.function], ids=lambda c: c.name)
def test_every_run_has_a_valid_config_on_a_cluster_of_gpus(check, tmp_path):
    site = site_with(("cuda", 2, 8), address="head:6379", storage=tmp_path, engine_pythons=BOTH_ENGINES)
    assert why_skipped(check, site) is None
    config = load_config(overrides(Job(check, site, tmp_path), {}))
    roles = config.actor_rollout_ref
    own_pools = sum(role.enable_resource_pool for role in (roles.rollout, roles.ref, config.critic))
    used = config.trainer.nnodes * config.trainer.n_gpus_per_node + own_pools
    assert used == (16 if check.takes_all_devices else check.devices)
    assert roles.rollout.server_python == BOTH_ENGINES.get(check.engine)
    assert config.ray_kwargs.ray_init["address"] == "head:6379"


@pytest.mark.parametrize(
    ("options", "gpus", "expected"),
    [
        ({}, [0, 8, 4], ("cuda", 2, 4)),
        ({"devices": 2}, [8, 8, 8], ("cuda", 3, 2)),
        ({"devices": 16}, [8, 8, 8], ("cuda", 3, 8)),
        ({}, [0, 0, 0], ("cpu", 2, 2)),
        ({"device": "cpu", "devices": 4}, [8, 8, 8], ("cpu", 2, 4)),
    ],
)
def test_every_node_that_has_devices_gives_as_many(options, gpus, expected):
    assert choose_devices(site_with(**options).options, gpus, [0, 64, 64]) == Devices(*expected)


def test_asking_for_a_gpu_where_there_is_none_names_the_fix():
    with pytest.raises(LockstepError, match=r"sees no GPU.*--device cpu"):
        choose_devices(site_with(device="cuda").options, [0], [2])


def test_gpus_of_one_kind_are_counted_and_a_broken_driver_is_quoted(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    write_program(tmp_path / "nvidia-smi", "for n in 1 2; do echo 'NVIDIA A10, 23028 MiB, 8.6, 580.1'; done")
    assert describe_machine().endswith("2 x NVIDIA A10 (23028 MiB, compute capability 8.6, driver 580.1)")
    write_program(tmp_path / "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    assert describe_machine().endswith("code 18: Driver/library version mismatch")


def test_the_report_keeps_its_shape_and_holds_no_credentials(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "se|cret-key")
    detail = "a|b se|cret-key \x1b[2J\nsecond line http://me:hunter2@localhost/"
    findings = [
        Finding(Status.FAILED, "One", detail),
        Finding(Status.FELL_BACK, "Two", "slow"),
        Finding(Status.PASSED, "Three", "ok"),
    ]
    quiet = Outcome(BY_NAME["collectives"], [Finding(Status.SKIPPED, "Four", "why")], "not shown")
    report = render([Outcome(BY_NAME["sandbox"], findings, "| the log: se|cret-key"), quiet])
    assert findings_in(report)["sandbox", "One"] == ("FAILED", r"a\|b *** \x1b[2J") and len(findings_in(report)) == 4
    assert "    | the log: ***" in report and "    second line http://***@localhost/" in report
    assert "not shown" not in report and report.endswith("1 passed, 1 skipped, 1 fell back, 1 failed.")
