"""`python -m trainer.doctor` with faults, on servers and on a cluster. `.ci/run` runs all of it on a healthy CPU."""

import os
import signal

import pytest

from tests.support.cluster import ADDRESSES, two_nodes
from tests.support.command import start_command
from tests.support.doctor import findings_in, injecting, run_doctor, with_result, write_program

NO_RENAME = """
def refuse(path, target):
    raise OSError(38, "Function not implemented")
if Path.cwd().name == "storage-rename":
    Path.rename = refuse
"""
WRONG_BROADCAST = "dist.broadcast = lambda tensor, src: None"
HALF_THE_ROWS = """
learn = TrainedRole.update
def update(self, batch, findings, objective, learning_rate):
    return learn(self, batch, findings[: len(findings) // 2], objective, learning_rate)
TrainedRole.update = update
"""
# The run's own check would stop it first.
UNCHECKED = "LogProbCheck.verify = lambda *arguments: None"
STALE_WEIGHTS = """
take = PolicyReplica._take
def take_the_first(self, weights):
    own = {name: weight.clone() for name, weight in weights}
    is_release = not any(weight.numel() for weight in own.values())
    take(self, (own if is_release else vars(self).setdefault("first", own)).items())
PolicyReplica._take = take_the_first
"""


def test_a_fault_gives_a_failed_finding_and_exit_code_and_the_other_checks_go_on(tmp_path):
    write_program(tmp_path / "bwrap", 'echo "no namespaces for hf_0123456789" >&2; exit 1')
    vllm = write_program(tmp_path / "python", "echo vllm 0.32.0")
    words = ["sandbox", "version", "graphs", "--device=cpu", "--vllm-python", vllm, "--sglang-python=absent/python"]
    done = run_doctor(tmp_path, *words, PATH=f"{tmp_path}:{os.environ['PATH']}", HF_TOKEN="hf_0123456789")
    findings = findings_in(done.output)
    assert done.code == 1 and "hf_0123456789" not in done.output
    assert {check for check, _ in with_result("FAILED", done.output)} == {"sandbox", "sglang/version"}
    assert "no namespaces for ***" in findings["sandbox", "The code sandbox on this machine"][1]
    assert findings["vllm/version", "Versions of vllm on this machine"] == ("passed", "vllm 0.32.0")
    assert findings["vllm/graphs", "GRPO on vllm, with CUDA graphs"] == ("skipped", "needs a GPU")


@pytest.mark.slow
def test_ctrl_c_leaves_the_table_so_far_and_no_process(tmp_path):
    vllm = write_program(tmp_path / "python", f"touch {tmp_path}/started; sleep 999")
    words = ["vllm/version", f"--vllm-python={vllm}"]
    with start_command(tmp_path, {}, *words, launcher=("-m", "trainer.doctor")) as running:
        running.wait_for((tmp_path / "started").exists)
        os.killpg(running.process.pid, signal.SIGINT)
        done = running.finish(check=False)
    assert done.code == 130 and ("versions", "Versions") in with_result("passed", done.output)


@pytest.mark.slow
def test_each_injected_fault_fails_its_own_finding(tmp_path):
    faults = {
        "trainer.preflight.cluster": NO_RENAME,
        "trainer.doctor.checks.collectives": WRONG_BROADCAST,
        "workers.roles.handles": HALF_THE_ROWS,
        "rollout.engines.log_prob_check": UNCHECKED,
        "workers.decoding.weights": STALE_WEIGHTS,
    }
    words = ["collectives", "storage", "embedded/step", "--device=cpu"]
    done = run_doctor(tmp_path, *words, PYTHONPATH=injecting(tmp_path, faults))
    assert done.code == 1
    assert with_result("FAILED", done.output) == {
        ("collectives", "Broadcast"),
        ("storage/rename", "Renaming a folder"),
        ("embedded/step", "GRPO on the embedded engine"),
        ("embedded/step", "Weight sync"),
        ("embedded/step", "Sleep and wake"),
    }, done.output
    assert findings_in(done.output)["collectives", "Broadcast"][1] == "wrong on rank(s) [1]"
    assert "cannot be renamed (Function not implemented)" in done.output


@pytest.mark.slow
def test_a_part_that_fell_back_shows_as_such(tmp_path):
    faults = {"workers.checks.decoder": "def block_errors(*arguments):\n    raise RuntimeError('no kernel')"}
    done = run_doctor(tmp_path, "fast-parts", "--device=cpu", PYTHONPATH=injecting(tmp_path, faults))
    findings = {
        subject: finding for (check, subject), finding in findings_in(done.output).items() if check == "fast-parts"
    }
    assert done.code == 1 and with_result("FELL BACK", done.output) == {("fast-parts", "The embedded decoder")}
    assert "to the model's own forward" in findings["The embedded decoder"][1] and "no kernel" in done.output
    assert findings["Tree attention"][0] == findings["The chunked head"][0] == "passed"
    assert findings["The fused head"] == findings["Decoding with CUDA graphs"] == ("skipped", "needs a GPU")


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server(engine, server_python, tmp_path):
    done = run_doctor(tmp_path, engine, "--device=cpu", f"--{engine}-python", server_python(engine), "--timeout=1500")
    assert done.code == 0, done.output
    expected = {("step", "Sleep and wake"), ("step", "Weight sync"), ("tp2", "Weight sync"), ("pools", "Weight sync")}
    assert {(f"{engine}/{name}", subject) for name, subject in expected} <= with_result("passed", done.output)


@pytest.mark.slow
def test_a_cluster_with_storage_that_its_nodes_share_and_storage_that_they_do_not(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    doctor = ["-m", "trainer.doctor", "--address=auto"]
    with two_nodes(tmp_path, cpus=(1, 1)) as cluster:
        good = cluster.submit_python(*doctor, f"--storage={shared}", "collectives", "storage", "sandbox", "cluster")
        bad = cluster.submit_python(*doctor, f"--storage={cluster.work}", "storage/shared")
    assert good.code == 0, good.output
    findings = findings_in(good.output)
    assert findings["versions", "Versions on all 2 nodes"][0] == "passed"
    assert findings["collectives", "All-gather"] == ("passed", "right on all 2 ranks")
    assert findings["storage/shared", "Reading every file after a rename"][1].startswith("on all 2 nodes: works")
    assert findings["layouts/cluster", "GRPO on every device of every node"][0] == "passed"
    assert bad.code != 0 and f"on node 2 ({ADDRESSES[1]}): cannot read what another machine wrote" in bad.output
    assert not [*shared.iterdir(), *cluster.work.iterdir()]
