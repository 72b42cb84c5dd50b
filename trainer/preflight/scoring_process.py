"""A scoring worker without Ray, in a process that imports no torch."""

import multiprocessing
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from configs.errors import LockstepError
from reward.functions import Traits, UserFunction, Verifier
from reward.score import Outcome, Sample, ScoreFailure, overran
from reward.worker import ScoreWorker
from trainer.run.import_guard import prepare_worker
from workers.cluster.sites import Sites

_LOAD_SECONDS = 600.0


class ScoringProcess:
    """A call that hangs or crashes must not take the plan with it."""

    def __init__(self, functions: Mapping[str, UserFunction | Verifier], timeout: float) -> None:
        self._functions = functions
        self._timeout = timeout
        self._context = multiprocessing.get_context("spawn")

    def start(self) -> dict[str, Traits]:
        self._pipe, far_end = self._context.Pipe()
        self._process = self._context.Process(target=_serve, args=(far_end,))
        self._process.start()
        far_end.close()
        try:
            arguments = (self._functions, self._timeout, Sites())
            traits: dict[str, Traits] = self._call("load", arguments, _LOAD_SECONDS)
        except (TimeoutError, EOFError, OSError):
            raise LockstepError("The import of the reward function hung, or ended its process.") from None
        return traits

    def score(self, method: str, name: str, samples: list[Sample]) -> list[Outcome]:
        try:
            outcomes: list[Outcome] = self._call(method, (name, samples), self._timeout + 1)
            return outcomes
        except (TimeoutError, EOFError, OSError) as error:
            self.end()
            self.start()
            failure = overran(self._timeout) if isinstance(error, TimeoutError) else ScoreFailure("ended its process.")
            return [failure] * len(samples)

    def end(self) -> None:
        self._process.kill()
        self._process.join()

    def _call(self, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        self._pipe.send((method, arguments))
        if not self._pipe.poll(seconds):
            raise TimeoutError
        if isinstance(result := self._pipe.recv(), LockstepError):
            raise result
        return result


def _serve(pipe: Connection) -> None:
    prepare_worker()
    worker = ScoreWorker()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(worker, method)(*arguments))
        except LockstepError as error:
            pipe.send(error)
