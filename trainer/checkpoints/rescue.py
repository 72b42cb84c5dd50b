"""Saves the last completed step when a run is stopped or fails."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import ray

from configs.errors import LockstepError, summarize
from configs.schema.models import ShardingConfig
from trainer.checkpoints.manifest import Progress
from trainer.checkpoints.saving import Saver
from trainer.collection.source import BatchSource
from workers.cluster.faults import WorkerLost
from workers.cluster.waiting import plain_errors, reporting
from workers.roles.roster import Roles
from workers.training.shard import TrainedShard

logger = logging.getLogger("lockstep")

_ANSWER_SECONDS = 60.0


class Futile(LockstepError):
    """The same command would end the same way."""


@dataclass
class Rescue:
    saver: Saver
    roles: Roles
    source: BatchSource
    sharding: ShardingConfig  # The actor's.
    decodes_on_the_devices: bool  # Decoding then holds the thread that saves.
    _progress: Progress | None = None  # The step that the weights are of. None before the first, and during an update.
    _is_final: bool = False

    def weights_will_change(self) -> None:
        self._progress = None

    def step_completed(self, progress: Progress, is_final: bool) -> None:
        """`is_final`: it is the last step, and the run was to end by saving it."""
        self._progress = progress
        self._is_final = is_final

    @contextlib.contextmanager
    def on_any_ending(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.saver.wait()
            if progress := self._unsaved:
                self._save(progress)
            self.saver.say_how_to_go_on()
            raise
        except Exception as error:
            with _only_warning(self.saver.last_begun):
                self.saver.wait()
            if progress := self._unsaved:
                self._save_after(error, progress)
            if not isinstance(error, WorkerLost | Futile):  # A restart may follow a lost worker.
                self.saver.say_how_to_go_on()
            raise

    @property
    def _unsaved(self) -> Progress | None:
        """After a save has failed, no other is tried."""
        if self._progress and self._progress.step != self.saver.last_begun and not self.saver.has_failed:
            return self._progress
        return None

    def _save_after(self, error: Exception, progress: Progress) -> None:
        logger.info("Saving step %d, after this error: %s", progress.step, summarize(error))
        with _only_warning(progress.step):
            self._wait_for_devices()
            self._save(progress)

    def _wait_for_devices(self) -> None:
        """After an error, one may be gone, or be stuck in a collective. A save would then never end."""
        with plain_errors("the save"):
            for role in self.roles.trained.values():
                ray.get([host.whereabouts.remote() for host in role.shards.hosts], timeout=_ANSWER_SECONDS)
            if self.decodes_on_the_devices:
                self.source.abort()
            for name, role in self.roles.trained.items():
                calls = role.shards.start(_holds_master_weights, range(role.shards.size))
                if not all(ray.get(calls, timeout=_ANSWER_SECONDS)):
                    raise LockstepError(f"The {name} was in the middle of a pass.")

    def _save(self, progress: Progress) -> None:
        with reporting(f"the save of step {progress.step}"):
            # Offloaded state comes back to the device to be saved.
            if self.sharding.param_offload or self.sharding.optimizer_offload:
                self.source.abort()
                self.source.free_devices()
            self.saver.save(
                progress,
                self.roles,
                exports_actor=self._is_final,
                is_provisional=not self._is_final,
                ledger=self.source.state.ledger,
            )
        self.saver.wait()


@contextlib.contextmanager
def _only_warning(step: int | None) -> Iterator[None]:
    """So that the first error is the one that is reported."""
    try:
        yield
    except Exception as second:
        cause = str(second) if isinstance(second, LockstepError) else summarize(second)
        logger.warning("Step %s could not be saved. %s", step, cause)


def _holds_master_weights(shard: TrainedShard, rank: int) -> bool:
    """A pass that fails under FSDP leaves gathered copies in their place, in the precision of compute."""
    masters = {parameter for group in shard.optimizer.param_groups for parameter in group["params"]}
    return set(shard.sharded.trained_parameters().values()) == masters
