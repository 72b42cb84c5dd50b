"""Traces of the steps in `trainer.profile_steps`."""

import contextlib
import logging
from collections.abc import Iterator

from configs.schema import TrainerConfig
from workers.cluster.devices.profiling import Profiler
from workers.roles.roster import Roles

logger = logging.getLogger("lockstep")


@contextlib.contextmanager
def profiled(step: int, config: TrainerConfig, roles: Roles) -> Iterator[None]:
    pools = {role.pool.shape.section: role.pool for role in roles.all} if step in config.profile_steps else {}
    profilers = {name: pool.host("profiler", Profiler) for name, pool in pools.items()}
    for profiler in profilers.values():
        profiler.call(Profiler.start)
    yield
    folder = config.run_folder / f"profile/step_{step}"
    for name, profiler in profilers.items():
        profiler.call(Profiler.write, folder, name)
    if profilers:
        logger.info("The traces of step %d are in %s.", step, folder)
