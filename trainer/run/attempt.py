"""What a run has before any model loads: that which outlasts a restart, and that of one attempt."""

import contextlib
import functools
import logging
from dataclasses import dataclass

from configs.replicas import PoolShape
from configs.roles import RoleSpec, roles_of
from configs.schema import Config
from trainer.checkpoints.folders.aside import Clearing
from trainer.checkpoints.resume import Identity, Start
from trainer.data.stream import PromptStream
from trainer.preflight.choices import chosen_roles, described, recomputation_of
from trainer.preflight.cluster import check_same_source, check_shared_folder
from trainer.preflight.hardware import Hardware
from trainer.preflight.inputs import Inputs
from trainer.preflight.memory import Workload
from trainer.preflight.shortfalls import shortfalls, workload_of
from trainer.run.restarts import Restarts
from trainer.run.shipping import install_code
from trainer.run.stopping import Stop
from workers.cluster.lodging import Lodging
from workers.cluster.pool import DeviceType
from workers.cluster.pools import Pools
from workers.cluster.runtime import is_private
from workers.model.files import pad_id_of
from workers.roles.roster import Roles

logger = logging.getLogger("lockstep")


@dataclass
class Run:
    config: Config
    inputs: Inputs
    identity: Identity
    stop: Stop
    lodging: Lodging
    restarts: Restarts
    clearing: Clearing
    first_devices: tuple[DeviceType, PoolShape] | None = None  # The trainer's pool, as the first attempt got it.
    has_begun: bool = False  # An attempt has passed all the checks.

    @functools.cached_property
    def workload(self) -> Workload | None:
        return workload_of(self.config, self.inputs)


@dataclass(frozen=True)
class Attempt:
    """A batch source is started from it: its own processes and checks first, then `begin`, then `load_roles`."""

    run: Run
    start: Start
    prompts: PromptStream
    pools: Pools  # Their processes are still starting.
    stack: contextlib.ExitStack  # It is closed when the attempt ends.

    def begin(self) -> None:
        """Waits for the devices and makes the last checks. Only then are an earlier run's files moved aside."""
        run = self.run
        config = run.config
        self.pools.connect()
        if not is_private(config.ray_kwargs.ray_init):
            check_same_source(self.pools.all)
        trained_pools = self.pools.of_trained(roles_of(config))
        check_shared_folder(config.trainer.run_folder, self.start.folder, config.trainer.saves, trained_pools)
        if config.actor_rollout_ref.actor.users_losses:
            self.pools.trainer.devices.call(install_code, run.inputs.code)
        if not run.has_begun:
            self._warn_of_shortfalls()
            run.clearing.carry_out()
            run.has_begun = True

    def load_roles(self) -> Roles:
        """With the weights of the checkpoint, if there is one."""
        inputs = self.run.inputs
        pad_id = pad_id_of(inputs.renderer.tokenizer)
        roles = Roles.start(self._chosen_roles(), self.pools.of, inputs.train_plan.context_length, pad_id)
        self.start.restore(roles)
        for role in roles.all:
            role.token_cap = self.run.restarts.token_caps.get(role.spec.name)
        return roles

    @functools.cached_property
    def _hardware(self) -> Hardware:
        return Hardware.of_pool(self.run.config.trainer, self.pools.trainer)

    def _warn_of_shortfalls(self) -> None:
        if self.run.workload:
            for shortfall in shortfalls(self.run.config, self.run.workload, self._hardware):
                logger.warning(shortfall)

    def _chosen_roles(self) -> list[RoleSpec]:
        """With the plan's choices, unless memory has run out with them."""
        run = self.run
        asked = roles_of(run.config)
        if not run.workload or run.restarts.has_run_out_of_memory:
            return asked
        chosen = chosen_roles(run.config, run.workload, self._hardware)
        run.restarts.spends_spare_memory = chosen != asked
        for role, as_asked in zip(chosen, asked, strict=True):
            if role.sharding != as_asked.sharding and role.held_by == "shards":
                logger.info("The %s %s.", role.name, described(role))
            if role.model != as_asked.model:
                logger.info("The %s %s.", role.name, recomputation_of(role, run.workload))
        return chosen
