"""The driver's handle on a snapshot that a role's ranks are writing."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from pathlib import Path

from workers.cluster.waiting import plain_errors
from workers.training.snapshot import Written, write_indexes


@dataclass(frozen=True)
class StateWrite:
    role: str
    ranks: Sequence[Future[dict[Path, Written]]]
    is_of_a_copy: bool  # If not, the role must be left alone until the ranks are done.

    @property
    def late_ranks(self) -> list[int]:
        return [rank for rank, own in enumerate(self.ranks) if not own.done()]

    def finish(self) -> dict[Path, str]:
        """Returns the fingerprints of the files. It makes no call to Ray, so its thread may outlive the run."""
        with plain_errors(f"the write of the {self.role}'s state"):
            for ended in wait(self.ranks, return_when=FIRST_EXCEPTION).done:
                ended.result()
        return write_indexes([own.result() for own in self.ranks])
