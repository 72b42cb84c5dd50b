"""Builds a trainer's parts in the order that shows mistakes soonest, and takes them down however it ends."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator

from configs.roles import own_pools, roles_of
from trainer.checkpoints.rescue import Rescue
from trainer.checkpoints.resume import Start
from trainer.checkpoints.saving import Saver
from trainer.checkpoints.timing import Checkpoints
from trainer.collection.source import BatchSource
from trainer.data.stream import PromptStream
from trainer.learning.learner import Learner
from trainer.preflight.cluster import check_sizes
from trainer.recording import Recorder, open_trackers
from trainer.run.attempt import Attempt, Run
from trainer.run.guarding import Guarded
from trainer.run.ray_start import start_ray
from trainer.run.skipped_updates import SkipWatch
from trainer.schedule import Schedule
from trainer.tracking.ledger_files import LedgerFiles
from trainer.tracking.trackers import Tracker
from workers.cluster.nodes import noticing_loss, wait_for_room
from workers.cluster.pools import Pools
from workers.roles.roster import Roles

StartSource = Callable[[Attempt], tuple[BatchSource, Roles]]


@contextlib.contextmanager
def assembled(
    run: Run, start: Start, prompts: PromptStream, schedule: Schedule, saver: Saver, start_source: StartSource
) -> Iterator[Guarded]:
    """None of its workers is left for another attempt."""
    config = run.config
    settings = config.trainer
    with contextlib.ExitStack() as stack:
        attempt = Attempt(run, start, prompts, _start_pools(run, stack), stack)
        source, roles = start_source(attempt)
        learner = _learner(attempt, roles, schedule.last_step)
        trackers = _trackers(attempt, source, schedule)
        engine = roles.actor.spec.engine
        decodes_on_the_devices = engine is not None and engine.config.name == "embedded" and engine.pool is None
        skips = SkipWatch(settings.max_skipped_steps, schedule.last_step, learner.state.skipped_steps)
        yield Guarded(
            schedule=schedule,
            source=source,
            learner=learner,
            checkpoints=Checkpoints(
                saver,
                roles,
                source,
                learner.state,
                schedule.saves,
                schedule.last_step,
                settings.val_only,
                skips.has_failed,
            ),
            recorder=Recorder(settings, run.inputs.renderer.tokenizer, trackers, roles.actor.pool.size),
            config=settings,
            roles=roles,
            stop=run.stop,
            rescue=Rescue(saver, roles, source, config.actor_rollout_ref.actor.fsdp_config, decodes_on_the_devices),
            skips=skips,
        )


def _start_pools(run: Run, stack: contextlib.ExitStack) -> Pools:
    config = run.config
    start_ray(config, run.stop, run.lodging, stack)
    settings = config.trainer
    roles = roles_of(config)
    if run.first_devices:
        # Where the config leaves them open, what is left of the cluster would give others, or the CPU.
        device_type, shape = run.first_devices
        settings = dataclasses.replace(settings, device=device_type, n_gpus_per_node=shape.devices_per_node)
        if run.restarts.lost_nodes:
            wait_for_room([shape, *own_pools(roles)], device_type, run.restarts.lost_nodes, settings.node_timeout)
    pools = Pools(settings, roles, config.actor_rollout_ref.nccl_timeout, stack, run.lodging)
    run.first_devices = (pools.trainer.device_type, pools.trainer.shape)
    stack.enter_context(noticing_loss(pools.nodes))
    check_sizes(config, run.inputs.model_configs, pools.trainer.shape)
    return pools


def _trackers(attempt: Attempt, source: BatchSource, schedule: Schedule) -> list[Tracker]:
    run = attempt.run
    settings = run.config.trainer
    trackers = attempt.stack.enter_context(
        open_trackers(settings, run.identity.settings, schedule.first_step, schedule.last_step, attempt.start.run_id)
    )
    ledger = source.state.ledger
    if ledger is None or settings.val_only:
        return trackers
    files = LedgerFiles(ledger, settings, schedule.last_step)
    attempt.stack.push(lambda error_type, *_: files.close(failed=error_type is not None))
    return [files, *trackers]


def _learner(attempt: Attempt, roles: Roles, total_steps: int) -> Learner:
    config = attempt.run.config
    engine = roles.actor.spec.engine
    return Learner(
        config.algorithm,
        config.actor_rollout_ref,
        config.critic,
        roles,
        copy.deepcopy(attempt.start.progress.learner),
        total_steps=total_steps,
        goal=attempt.run.inputs.goal,
        critic_warmup=config.trainer.critic_warmup,
        engine_pool=attempt.pools.of(engine.pool) if engine else None,
    )
