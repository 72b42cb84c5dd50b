"""A checkpoint on its way to the disk, under a name of its own. Every wait for it ends at one deadline."""

import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from trainer.checkpoints.keeping import Validated
from trainer.durable import flush_to_disk
from workers.cluster.processes.threads import in_thread
from workers.cluster.waiting import patience
from workers.roles.state_write import StateWrite

logger = logging.getLogger("lockstep")

_PREFIX = ".saving"


class Overdue(LockstepError):
    """The disk may hang, so nothing more is asked of it."""


class Writing:
    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder = folder
        # A rank that was given up for lost may still be writing to an earlier one.
        self.partial = folder.with_name(f"{_PREFIX}-{uuid.uuid4().hex[:8]}")
        self._replaced = folder.with_name(".replaced")
        self._seconds = seconds
        self._started = time.monotonic()
        self._states: list[StateWrite] = []
        self._background: Future[None] | None = None
        self._is_given_up = False
        self._lock = threading.Lock()
        self._validated: Validated | None = None
        self._is_sealed = False

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_over(self) -> bool:
        """Whether `wait` would end at once."""
        return self._background is None or self._background.done() or self.age >= self._seconds

    def remove_leftovers(self) -> None:
        for leftover in (*self.folder.parent.glob(f"{_PREFIX}*"), self._replaced):
            shutil.rmtree(leftover, ignore_errors=True)

    def add(self, state: StateWrite) -> None:
        if not self._states:  # An export may have taken long, and has limits of its own.
            self._started = time.monotonic()
        self._states.append(state)
        if not state.is_of_a_copy:
            logger.info("The host has no room for a copy of the %s's state, so training waits for it.", state.role)
            self._wait_for(state.ranks)

    def go_on_in_the_background(self, complete: Callable[[], None]) -> None:
        self._background = in_thread(complete)

    def wait(self) -> None:
        if self._background:
            self._wait_for([self._background])
            self._background.result()

    def offer(self, validated: Validated) -> bool:
        """Whether it came in time to go into the folder."""
        with self._lock:
            if not self._is_sealed:
                self._validated = validated
            return not self._is_sealed

    def finish_states(self) -> dict[Path, str]:
        """Returns the fingerprints of the ranks' files, when all that is in the folder is on the disk."""
        files: dict[Path, str] = {}
        for state in self._states:
            files |= state.finish()
        # It also fails if a rank wrote to a disk that this node does not see.
        for path in {*files, *self.partial.rglob("*")}:
            flush_to_disk(path)
        return files

    def seal(self) -> Validated | None:
        """What was offered until now."""
        with self._lock:
            self._is_sealed = True
            return self._validated

    def publish(self) -> None:
        if self._is_given_up:  # Another run may have the folder by now.
            raise Overdue(f"{self.folder} was given up.")
        if self.folder.exists():
            self.folder.rename(self._replaced)
        self.partial.rename(self.folder)

    def _wait_for(self, futures: Sequence[Future[Any]]) -> None:
        """Until all have ended, or one has failed."""
        try:
            while True:
                ended, late = wait(futures, min(patience.seconds, self._seconds - self.age), FIRST_EXCEPTION)
                if not late or any(each.exception() for each in ended):
                    return
                if self.age >= self._seconds:
                    raise Overdue(
                        f"After trainer.save_timeout={self._seconds:g} s, it still waits for {self._awaited()}. "
                        "Check that disk, or raise the limit."
                    )
                logger.info("Waiting for %s, for %.0f s so far, on %s.", self.folder, self.age, self._awaited())
        except BaseException:  # A second Ctrl-C too.
            self._is_given_up = True
            raise

    def _awaited(self) -> str:
        late = [(state.role, ranks) for state in self._states if (ranks := state.late_ranks)]
        described = [f"the {role}'s rank {', '.join(map(str, ranks))}" for role, ranks in late]
        return " and ".join(described) or "the driver's own writes"
