"""The client of a Sandbox Fusion service."""

import asyncio
import json
import os
import random
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from configs.schema.reward import SandboxFusionConfig
from workers.sandbox.program import Execution, SandboxOutage, Slots, utf8

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0
_REPLY_GRACE_SECONDS = 30.0


class _Fault(Exception):
    """Of one attempt. Libraries' messages and error pages are not quoted, since they may repeat the URL."""


class FusionSandbox:
    def __init__(self, config: SandboxFusionConfig) -> None:
        self.concurrency = config.max_concurrent
        self._config = config
        self._url = config.url or ""
        self._slots = Slots(self.concurrency)

    async def run(self, code: str, stdin: str = "") -> Execution:
        request = {
            "language": "python",
            "code": utf8(code).decode(),
            "stdin": utf8(stdin).decode(),
            "run_timeout": self._config.run_timeout,
            "memory_limit_MB": self._config.memory_limit_mb,
        }
        attempts, pause = self._config.max_retries + 1, _FIRST_PAUSE
        async with self._slots.take():  # Held through the pauses, so a struggling service gets less work.
            for attempt in range(attempts):
                if attempt:
                    await asyncio.sleep(pause * random.SystemRandom().uniform(1, 1.5))
                    pause = min(2 * pause, _LONGEST_PAUSE)
                try:
                    return _read_reply(await self._post(request), self._config.max_output_kb * 1024)
                except _Fault as fault:
                    problem = str(fault)
        raise SandboxOutage(
            f"Sandbox Fusion at {_host(self._url)} failed on attempt {attempts} of {attempts}: {problem}."
        )

    async def _post(self, request: dict[str, Any]) -> bytes:
        limit = self._config.run_timeout + _REPLY_GRACE_SECONDS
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
            number = error.errno if isinstance(error, OSError) and not isinstance(error, aiohttp.ClientSSLError) else 0
            reason = f" ({os.strerror(number)})" if number and number > 0 else ""
            raise _Fault(type(error).__name__ + reason) from None


def _read_reply(body: bytes, output_limit: int) -> Execution:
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
    too_long = len(stdout) + len(stderr) > output_limit
    match statuses:
        case ("Success", "Finished"):
            return Execution("output_limit" if too_long else "finished", *texts)
        case ("Failed", "Finished"):
            return Execution("output_limit" if too_long else "failed", *texts)
        case ("Failed", "TimeLimitExceeded"):
            return Execution("output_limit" if too_long else "timeout", *texts)
    raise _Fault(f"its reply has the statuses {statuses}")


def _host(url: str) -> str:
    """A password or token may be in any other part of the URL."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if not parts.netloc or url.count("@") != parts.netloc.count("@"):  # A "/" in a password ends the host early.
        return "reward.sandbox_fusion.url"
    return parts.netloc.rpartition("@")[2]
