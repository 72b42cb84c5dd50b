"""A scoring worker without Ray, in a process that imports no torch."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from configs.errors import LockstepError
from configs.user_code import UserCode
from reward.functions import Traits, UserFunction, Verifier
from reward.score import Call, Outcome, ScoreFailure, overran
from reward.worker import ScoreWorker
from workers.cluster.processes.open_files import raise_open_file_limit
from workers.cluster.processes.output import guard_own_output
from workers.cluster.sites import Sites

_LOAD_SECONDS = 600.0


class ScoringProcess:
    """A call that hangs or crashes must not take the plan with it."""

    def __init__(self, functions: Mapping[str, UserFunction | Verifier], code: UserCode, timeout: float) -> None:
        self._functions = functions
        self._code = code
        self._timeout = timeout

    def start(self) -> dict[str, Traits]:
        self._pipe, far_end = multiprocessing.Pipe()
        # Not with multiprocessing, which would run the caller's script again.
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", __name__, str(far_end.fileno())],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            pass_fds=[far_end.fileno()],
        )
        far_end.close()
        arguments = (self._functions, self._timeout, Sites(code=self._code))
        try:
            traits: dict[str, Traits] = self._call("load", arguments, _LOAD_SECONDS)
        except (TimeoutError, EOFError, OSError):
            raise LockstepError("The import of the reward function hung, or ended its process.") from None
        return traits

    def score(self, name: str, call: Call) -> list[Outcome]:
        try:
            outcomes: list[Outcome] = self._call("score", (name, [call]), self._timeout + 1)[0]
            return outcomes
        except TimeoutError:
            failure = overran(self._timeout)
        except (EOFError, OSError):
            failure = ScoreFailure("ended its process.")
        self.end()
        self.start()
        return [failure] * (call.size or 1)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _call(self, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        self._pipe.send((method, arguments))
        if not self._pipe.poll(seconds):
            raise TimeoutError
        result = self._pipe.recv()
        if isinstance(result, LockstepError):
            raise result
        return result


def _serve(pipe: Connection) -> None:
    guard_own_output()
    raise_open_file_limit()
    worker = ScoreWorker()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(worker, method)(*arguments))
        except LockstepError as error:
            pipe.send(error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
