import asyncio
import contextlib
import gc
import itertools
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from configs.errors import LockstepError
from configs.schema.reward import SandboxFusionConfig
from reward.verifiers.code import compute_score
from workers.sandbox import fusion, local
from workers.sandbox.choose import open_sandbox, require_sandbox
from workers.sandbox.program import Execution, SandboxOutage

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(bubblewrap):
    return lambda code, stdin="", **settings: asyncio.run(sandbox_with(**settings).run(code, stdin))


def sandbox_with(**settings):
    return open_sandbox(SandboxFusionConfig(**settings))


def sleeper(name):
    """A program with a detached child. Both can be found by `name`, and end by themselves."""
    return (
        "import os, sys\nif not os.fork(): os.setsid()\n"
        f"os.execv(sys.executable, [sys.executable, '-c', 'import time; time.sleep(120)', {name!r}])"
    )


def named(name):
    return [each for each in psutil.process_iter(["cmdline"]) if name in (each.info["cmdline"] or [])]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_program_gets_its_input_and_returns_both_outputs(run):
    code = "import os, sys\nprint(os.read(0, os.fstat(0).st_size).decode()[::-1])\nprint('é', file=sys.stderr)\nexit()"
    assert run(code, "ab" * 200_000) == Execution("finished", "ba" * 200_000 + "\n", "é\n")
    asyncio.run(require_sandbox(sandbox_with()))


@pytest.mark.parametrize(
    "code",
    [
        "def (",
        "\ud800",
        "import ctypes; ctypes.string_at(0)",
        "import os; os.kill(0, 9)",
        "import sys; sys.stdout.buffer.write(b'\\xff'); sys.exit('bwrap: No permissions to create new namespace')",
    ],
)
def test_a_programs_own_failure_is_no_outage(run, code):
    assert run(code).outcome == "failed"


def test_the_supervisor_is_out_of_the_programs_reach(run):
    code = """
import os, resource, signal
assert os.getppid() == 1 and b"_PR_SET_DUMPABLE" in open("/proc/1/cmdline", "rb").read()
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
    os.kill(1, number)
for attempt in (lambda: open("/proc/1/fd/1", "w"), lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))):
    try:
        attempt()
    except PermissionError:
        print("refused")
print(len(os.listdir("/proc/self/fd")), open("/proc/self/status").read().split("CapEff:")[1].split()[0])
"""
    assert run(code) == Execution("finished", f"refused\nrefused\n4 {'0' * 16}\n", "")


def test_the_users_files_environment_and_network_are_hidden(run, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("x")
    monkeypatch.setenv("SANDBOX_TEST_SECRET", "x")
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
import os, socket, sys
assert not any(map(os.path.exists, [{str(secret)!r}, "secret", {__file__!r}]))
assert "SANDBOX_TEST_SECRET" not in os.environ
assert socket.socket().connect_ex({server.getsockname()}) != 0
for folder in ("/", "/dev", "/usr/lib", os.path.dirname(os.__file__)):
    assert os.statvfs(folder).f_flag & os.ST_RDONLY, folder
open("left-over", "w")
"""
        assert run(code) == Execution("finished", "", "")
    assert run("import os; print(os.path.exists('left-over'))").stdout == "False\n"


def test_numpy_threads_and_pools_work_but_other_packages_are_hidden(run):
    code = """
import importlib.util, multiprocessing, numpy, threading
threading.stack_size(2**28)
thread = threading.Thread(target=print, args=[int(numpy.ones(3) @ numpy.ones(3))])
thread.start(), thread.join(), threading.stack_size(0)
with multiprocessing.Pool(2) as pool:
    print(pool.map(abs, [-1]), [name for name in ("pip", "pytest", "workers") if importlib.util.find_spec(name)])
"""
    assert run(code) == Execution("finished", "3\n[1] []\n", "")


def test_time_is_cpu_time_with_a_longer_limit_on_the_clock(bubblewrap):
    sandbox = sandbox_with(run_timeout=0.5)
    sandbox._wall_seconds = 100  # However busy the machine is.
    busy = "import os, time\nif os.fork(): os.wait()\nelse:\n    while time.process_time() < 10: pass"
    assert asyncio.run(sandbox.run(busy)).outcome == "timeout"
    assert asyncio.run(sandbox.run("import time; time.sleep(0.7)")).outcome == "finished"
    idle = "import os, time; os.close(1); os.close(2); time.sleep(60)"
    assert asyncio.run(sandbox_with(run_timeout=0.1).run(idle)).outcome == "timeout"


@pytest.mark.parametrize(
    ("code", "sign"),
    [
        ("bytearray(100 * 2**20)", "MemoryError"),
        ("os.fork(); os.fork(); held = b'x' * 30 * 2**20; time.sleep(20)", "memory limit"),
        (
            "for name in '/tmp/a', '/dev/shm/b': open(name, 'wb').write(b'x' * 30 * 2**20)\ntime.sleep(20)",
            "memory limit",
        ),
        ("for name in range(70_000): os.mknod(str(name))\ntime.sleep(20)", "memory limit"),
        ("os.memfd_create('uncounted')", "not implemented"),
        ("assert ctypes.CDLL(None).unshare(0x10000000) == 0, 'no namespace'", "AssertionError: no namespace"),
    ],
)
def test_memory_is_limited(run, code, sign):
    execution = run(f"import ctypes, os, time\n{code}", memory_limit_mb=64)
    assert execution.outcome == "failed" and sign in execution.stderr


def test_each_program_has_its_own_limit_on_processes(bubblewrap):
    code = """
import os, time
for count in range(1, 20):
    try:
        if os.fork() == 0:
            time.sleep(20)
            os._exit(0)
    except BlockingIOError:
        break
time.sleep(0.2)
print(count)
"""

    async def both():
        return await asyncio.gather(*[sandbox_with(max_processes=limit).run(code) for limit in (1, 5, 5)])

    assert [each.stdout for each in asyncio.run(both())] == ["1\n", "5\n", "5\n"]


@pytest.fixture
def crowded_core():
    """The line by which a program moves to a core that another process keeps busy."""
    move = f"import os, time; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    with subprocess.Popen([sys.executable, "-c", move + "while time.process_time() < 30: pass"]) as rival:
        yield move
        rival.kill()


def test_waiting_for_a_core_is_not_held_against_a_program(bubblewrap, crowded_core, monkeypatch):
    sandbox, code = sandbox_with(), crowded_core + "while time.process_time() < 0.6: pass"
    sandbox._wall_seconds = 0.9
    assert asyncio.run(sandbox.run(code)).outcome == "finished"
    monkeypatch.setattr(local, "_PATIENCE_SECONDS", -0.7)
    with pytest.raises(SandboxOutage, match="too busy"):
        asyncio.run(sandbox.run(code))


def test_a_program_that_is_killed_from_outside_runs_again(bubblewrap):
    name = uuid.uuid4().hex
    program = (
        f"import os, sys; os.execv(sys.executable, [sys.executable, '-c', 'import time; time.sleep(3)', {name!r}])"
    )

    async def kill_once():
        task = asyncio.create_task(sandbox_with().run(program))
        await asyncio.to_thread(wait_until, lambda: named(name))
        named(name)[0].kill()
        return await task

    assert asyncio.run(kill_once()).outcome == "finished"


def test_a_program_that_fails_while_the_machine_is_out_of_memory_has_no_outcome(run, monkeypatch):
    monkeypatch.setattr(local, "_out_of_memory_kills", itertools.count().__next__)
    assert run("pass").outcome == "finished"
    with pytest.raises(SandboxOutage, match="out of memory"):
        run("import os; os.kill(os.getpid(), 9)")


def test_output_is_limited(run):
    assert run("print('x' * 1023)", max_output_kb=1).outcome == "finished"
    assert run("print('x' * 10**7)", max_output_kb=1) == Execution("output_limit", "x" * 1024, "")
    assert run("import sys; sys.stderr.write('x' * 1025)", max_output_kb=1).outcome == "output_limit"


def test_programs_take_turns_on_any_event_loop(bubblewrap):
    sandbox = sandbox_with(max_concurrent=1)
    code = "import time; print(time.monotonic()); time.sleep(0.1); print(time.monotonic())"

    async def moments():
        executions = await asyncio.gather(sandbox.run(code), sandbox.run(code))
        return [float(word) for each in executions for word in each.stdout.split()]

    seen = asyncio.run(moments()) + asyncio.run(moments())
    assert len(seen) == 8 and seen == sorted(seen)
    assert sandbox_with(max_concurrent=10**6).concurrency <= os.cpu_count()


def test_cancelling_kills_the_program(bubblewrap):
    name = uuid.uuid4().hex

    async def cancel():
        task = asyncio.create_task(sandbox_with(run_timeout=100).run(sleeper(name)))
        await asyncio.to_thread(wait_until, lambda: len(named(name)) == 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not named(name)

    asyncio.run(cancel())


def test_nothing_outlives_a_killed_owner(bubblewrap):
    name = uuid.uuid4().hex
    script = (
        "import asyncio; from configs.schema.reward import *; from workers.sandbox.local import *\n"
        f"asyncio.run(LocalSandbox(SandboxFusionConfig(run_timeout=100)).run({sleeper(name)!r}))"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as owner:
        try:
            wait_until(lambda: len(named(name)) == 2)
            family = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, family)))


def test_a_sandbox_killed_from_outside_is_an_outage(bubblewrap):
    name = uuid.uuid4().hex

    async def kill():
        task = asyncio.create_task(sandbox_with(run_timeout=100).run(sleeper(name)))
        await asyncio.to_thread(wait_until, lambda: len(named(name)) == 2)
        ours = psutil.Process().children(recursive=True)
        next(each.parent() for each in named(name) if each.parent() in ours and each.children()).kill()
        await task

    with pytest.raises(SandboxOutage, match="exit code 137"):
        asyncio.run(kill())


def test_a_process_limit_that_does_not_hold_is_an_outage(run, monkeypatch):
    if not local._can_leave_root() or local._id_ranges("uid_map") != [(0, 2**32 - 1)]:
        pytest.skip("only the machine's root is exempt from the limit")
    monkeypatch.setattr(local, "_can_leave_root", lambda: False)
    with pytest.raises(SandboxOutage, match="does not enforce a limit on processes"):
        run("pass")


@pytest.mark.parametrize("reason", ["not on PATH", "No permissions to create new namespace"])
def test_no_bubblewrap_is_refused_with_the_ways_to_get_a_sandbox(tmp_path, monkeypatch, reason):
    if "namespace" in reason:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {reason}' >&2\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LockstepError, match=rf"(?s){reason}.*Install bubblewrap.*reward\.sandbox_fusion\.url"):
        asyncio.run(require_sandbox(sandbox_with()))


def reply(status="Success", run_status="Finished", stdout="42\n", stderr="", code=0):
    result = {"status": run_status, "execution_time": 0.1, "return_code": code, "stdout": stdout, "stderr": stderr}
    return {"status": status, "message": "", "compile_result": None, "run_result": result, "files": {}}


class Service:
    """Gives its answers in order, and then the last one again."""

    def __init__(self, *answers):
        self.answers, self.requests, self.active, self.most_active = answers, [], 0, 0

    async def handle(self, request):
        self.requests.append(await request.json())
        self.authorization = request.headers.get("Authorization")
        answer = self.answers[min(len(self.requests), len(self.answers)) - 1]
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        await asyncio.sleep(60 if answer == "hang" else 0.01)
        self.active -= 1
        if answer == "cut":
            request.transport.close()
        if isinstance(answer, int):
            return web.Response(status=answer, text=str(request.url), headers={"Location": "/run_code"})
        return web.Response(text=answer if isinstance(answer, str) else json.dumps(answer))

    def serve(self, work=lambda sandbox: sandbox.run("pass"), **settings):
        async def main():
            app = web.Application()
            app.router.add_post("/run_code", self.handle)
            runner = web.AppRunner(app, handler_cancellation=True)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url = f"http://user:hunter2@127.0.0.1:{runner.addresses[0][1]}/run_code?token=hunter2"
            try:
                return await work(sandbox_with(url=url, **settings))
            finally:
                await runner.cleanup()

        return asyncio.run(main())


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(fusion, "_FIRST_PAUSE", 0.001)


def test_fusion_is_sent_the_program_and_its_limits(recwarn):
    service = Service(reply())
    execution = service.serve(lambda sandbox: sandbox.run("a\ud800", "in"), run_timeout=2.5, memory_limit_mb=99)
    assert execution == Execution("finished", "42\n", "")
    assert service.requests == [
        {"language": "python", "code": "a?", "stdin": "in", "run_timeout": 2.5, "memory_limit_MB": 99}
    ]
    assert service.authorization.startswith("Basic ")
    gc.collect()
    assert not [warning for warning in recwarn if "Unclosed" in str(warning.message)]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (reply("Failed", stderr="SandboxError"), Execution("failed", "42\n", "SandboxError")),
        (reply(stdout="x" * 1025), Execution("output_limit", "x" * 1024, "")),
    ],
)
def test_fusion_does_not_retry_a_programs_own_failure(answer, expected):
    service = Service(answer)
    assert service.serve(max_output_kb=1) == expected and len(service.requests) == 1


LATE = reply("Failed", "TimeLimitExceeded", None, None)
KILLED = reply("Failed", stdout="", code=-9)


def core_share(share):
    return reply(stdout=f"{share}\n")


@pytest.mark.parametrize(
    ("answers", "outcome", "limits"),
    [
        ([LATE, core_share(0.98)], "timeout", [10]),
        ([LATE, core_share(0.25), reply()], "finished", [10, 40]),
        ([LATE, core_share(0.25), LATE, core_share(0.25)], "timeout", [10, 40]),
        ([KILLED, reply()], "finished", [10, 10]),
        ([reply("Failed", code=137), KILLED, core_share(1)], "failed", [10, 10]),
    ],
)
def test_fusion_runs_a_starved_or_killed_program_again(answers, outcome, limits):
    service = Service(*answers)
    assert service.serve().outcome == outcome and len(service.requests) == len(answers)
    assert [request["run_timeout"] for request in service.requests if request["code"] == "pass"] == limits


@pytest.mark.parametrize(
    ("answers", "message"), [([LATE, core_share(0.01)], "too busy"), ([LATE], "too busy"), ([KILLED], "out of memory")]
)
def test_a_service_that_starves_or_kills_any_program_is_an_outage(answers, message):
    with pytest.raises(SandboxOutage, match=message):
        Service(*answers).serve()


def test_the_probe_sees_a_crowded_core(crowded_core):
    printed = subprocess.check_output([sys.executable, "-c", crowded_core + fusion._PROBE])
    assert 0 < float(printed) < fusion._ENOUGH_OF_ITS_TIME


def test_an_output_that_fusion_cannot_take_is_wrong_only_if_a_short_one_is_expected():
    def score(expected):
        service = Service(reply("Failed", "TimeLimitExceeded", "1\n" * 70_000), core_share(1))
        truth = {"inputs": [""], "outputs": [expected]}
        return service.serve(lambda sandbox: compute_score("```python\npass\n```", truth, sandbox))["score"]

    assert score("1\n") == 0
    with pytest.raises(SandboxOutage, match="a right program would fail too"):
        score("1\n" * 250_000)


@pytest.mark.parametrize(
    "fault",
    [
        *(307, 404, 429, 504, "cut", "<html>", "[]"),
        {"status": "SandboxError", "message": "no disk", "run_result": None},
        {"status": "Failed", "run_result": None},
        reply("Failed", "Error"),
        reply(stdout=5),
    ],
)
def test_fusion_retries_a_fault_and_then_reports_an_outage(fault):
    assert Service(fault, fault, reply()).serve(max_retries=2).outcome == "finished"
    service = Service(fault)
    with pytest.raises(SandboxOutage, match=r"at 127\.0\.0\.1:\d+ failed on attempt 2 of 2") as caught:
        service.serve(max_retries=1)
    assert len(service.requests) == 2 and "hunter2" not in str(caught.value)


def test_a_silent_service_is_an_outage(monkeypatch):
    monkeypatch.setattr(fusion, "_REPLY_GRACE_SECONDS", 0.1)
    with pytest.raises(SandboxOutage, match=r"no reply within 0\.2 s"):
        Service("hang").serve(run_timeout=0.1, max_retries=0)


def test_fusion_holds_its_concurrency_limit():
    service = Service(reply())
    service.serve(lambda sandbox: asyncio.gather(*[sandbox.run("pass") for _ in range(12)]), max_concurrent=3)
    assert len(service.requests) == 12 and service.most_active <= 3


@pytest.mark.parametrize("url", ["http://u:hunter2@{}/run_code", "u:hunter2@{}/run_code", "http://u:hunter2/x@{}/"])
def test_an_unusable_url_is_refused_without_its_password(url):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        sandbox = sandbox_with(url=url.format(f"127.0.0.1:{deaf.getsockname()[1]}"))
        with pytest.raises(LockstepError, match=r"reward\.sandbox_fusion\.url") as caught:
            asyncio.run(require_sandbox(sandbox))
    assert "hunter2" not in str(caught.value)


def test_a_service_that_runs_nothing_is_refused():
    Service(reply()).serve(require_sandbox)
    with pytest.raises(LockstepError, match="python: not found"):
        Service(reply("Failed", stdout="", stderr="python: not found")).serve(require_sandbox)
