"""The client of a Sandbox Fusion service."""

import json
import os
import random
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from configs.schema.reward import SandboxFusionConfig
from workers.sandbox.program import PIPE_BYTES, Execution, SandboxOutage, Slots, utf8

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0
_REPLY_GRACE_SECONDS = 30.0
_KILLED_CODES = (-9, 137)  # SIGKILL, as the service and as its shell report it.
_RUNS_WHILE_BUSY = 3
_PATIENCE_SECONDS = 120.0  # How much longer than run_timeout a program may get on a busy service.
_ENOUGH_OF_ITS_TIME = 0.75
_PROBE_SECONDS = 10.0
# The service counts time on the clock. This prints the share of a core that a program gets there.
_PROBE = """\
import time
clock, cpu = time.monotonic(), time.process_time()
while time.monotonic() < clock + 0.3:
    pass
print((time.process_time() - cpu) / (time.monotonic() - clock))
"""


class _Reply(NamedTuple):
    execution: Execution
    was_killed: bool  # By a signal that the service's machine may have sent, or the program itself.


class _Fault(Exception):
    """Of one attempt. Libraries' messages and error pages are not quoted, since they may repeat the URL."""


class FusionSandbox:
    def __init__(self, config: SandboxFusionConfig) -> None:
        self.concurrency = config.max_concurrent
        self._config = config
        self._url = config.url or ""
        self._slots = Slots(self.concurrency)

    async def run(self, code: str, stdin: str = "") -> Execution:
        """A program whose time ran out on a busy service runs again, for as long as it needs to get its CPU time."""
        cpu_seconds = self._config.run_timeout
        seconds = cpu_seconds
        async with self._slots.take():  # Held through the pauses, so a struggling service gets less work.
            for _ in range(_RUNS_WHILE_BUSY):
                execution = await self._run_again_if_killed(code, stdin, seconds)
                if execution.outcome != "timeout":
                    return execution
                share = await self._share_of_a_core()
                if share * seconds >= _ENOUGH_OF_ITS_TIME * cpu_seconds:
                    return execution
                if share * (cpu_seconds + _PATIENCE_SECONDS) < cpu_seconds:
                    break
                seconds = cpu_seconds / share
        raise SandboxOutage(
            f"Sandbox Fusion at {_host(self._url)} is too busy: a program did not get its CPU time. "
            "Lower reward.sandbox_fusion.max_concurrent, or give the service more cores."
        )

    async def _run_again_if_killed(self, code: str, stdin: str, seconds: float) -> Execution:
        """Only what happens twice is the program's own doing."""
        reply = await self._request(code, stdin, seconds)
        if reply.was_killed:
            reply = await self._request(code, stdin, seconds)
            if reply.was_killed:
                await self._share_of_a_core()  # It raises if the machine kills every program.
        return reply.execution

    async def _share_of_a_core(self) -> float:
        probe = (await self._request(_PROBE, "", _PROBE_SECONDS)).execution
        if probe.outcome == "timeout":
            return 0.0
        try:
            return float(probe.stdout)
        except ValueError:
            raise SandboxOutage(
                f"Sandbox Fusion at {_host(self._url)} cannot run a program of five lines. Its machine may be out of "
                f"memory. The output was {(probe.stdout + probe.stderr)[-300:]!r}."
            ) from None

    async def _request(self, code: str, stdin: str, seconds: float) -> _Reply:
        import tenacity  # Runs without this service do not need it.

        request = {
            "language": "python",
            "code": utf8(code).decode(),
            "stdin": utf8(stdin).decode(),
            "run_timeout": seconds,
            "memory_limit_MB": self._config.memory_limit_mb,
        }
        attempts = self._config.max_retries + 1
        doubling = tenacity.wait_exponential(_FIRST_PAUSE, max=_LONGEST_PAUSE)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Fault),
            # tenacity's own jitter would draw from the `random` module, which a user's code may have seeded.
            wait=lambda state: doubling(state) * random.SystemRandom().uniform(1, 1.5),
            stop=tenacity.stop_after_attempt(attempts),
            reraise=True,
        )
        try:
            return await retrying(self._attempt, request)
        except _Fault as fault:
            raise SandboxOutage(
                f"Sandbox Fusion at {_host(self._url)} failed on attempt {attempts} of {attempts}: {fault}."
            ) from None

    async def _attempt(self, request: dict[str, Any]) -> _Reply:
        return _read_reply(await self._post(request), self._config.max_output_kb * 1024)

    async def _post(self, request: dict[str, Any]) -> bytes:
        limit = request["run_timeout"] + _REPLY_GRACE_SECONDS
        try:
            # A session for each request leaves nothing to close, and costs little beside starting an interpreter.
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=limit)) as session,
                session.post(self._url, json=request, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise _Fault(f"HTTP status {response.status}")
                return await response.read()
        except TimeoutError:
            raise _Fault(f"no reply within {limit:g} s") from None
        except (ValueError, aiohttp.NonHttpUrlClientError) as error:
            raise _Fault(f"its URL cannot be used ({type(error).__name__})") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _Fault(_describe_connection_error(error)) from None


def _describe_connection_error(error: Exception) -> str:
    kind = type(error).__name__
    if not isinstance(error, OSError) or isinstance(error, aiohttp.ClientSSLError):  # OpenSSL has its own numbers.
        return kind
    if error.errno is None or error.errno <= 0:
        return kind
    return f"{kind} ({os.strerror(error.errno)})"


def _read_reply(body: bytes, output_limit: int) -> _Reply:
    try:
        reply = json.loads(body)
        if reply["status"] == "SandboxError":
            raise _Fault(f"SandboxError {str(reply.get('message'))[-300:]!r}")
        run = reply["run_result"]
        stdout = utf8(run.get("stdout") or "")
        stderr = utf8(run.get("stderr") or "")
        statuses = (reply["status"], run["status"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _Fault("its reply is not the JSON of run_code") from None
    texts = stdout[:output_limit].decode(errors="replace"), stderr[:output_limit].decode(errors="replace")
    match statuses:
        case ("Success", "Finished"):
            execution = Execution("finished", *texts)
        case ("Failed", "Finished"):
            execution = Execution("failed", *texts)
        case ("Failed", "TimeLimitExceeded"):  # The service reads the output only when the program has ended.
            execution = Execution("timeout", *texts, may_have_stalled=len(stdout) >= PIPE_BYTES)
        case _:
            raise _Fault(f"its reply has the statuses {statuses}")
    if len(stdout) + len(stderr) > output_limit:
        execution = Execution("output_limit", *texts)
    return _Reply(execution, execution.outcome == "failed" and run.get("return_code") in _KILLED_CODES)


def _host(url: str) -> str:
    """A password or token may be in any other part of the URL."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    ends_within_a_password = url.count("@") != parts.netloc.count("@")  # As where the password has a "/".
    if not parts.netloc or ends_within_a_password:
        return "reward.sandbox_fusion.url"
    return parts.netloc.rpartition("@")[2]
