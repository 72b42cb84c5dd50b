"""Starts a GRPO run, and looks at it while its models and its engine are up."""

from collections.abc import Callable, Iterable, Sequence

from configs.checks import check_config
from configs.compose import load_config
from configs.sections import ACTOR
from configs.user_code import UserCode
from rollout.engines.servers.interpreter import nccl_mismatch
from trainer.doctor.checks.training.engine import TOLERANCE, graph_findings, sleep_findings, sync_findings
from trainer.doctor.checks.training.fast_parts import fast_part_findings
from trainer.doctor.checks.training.live import LiveRun
from trainer.doctor.checks.training.plain import gradient_error
from trainer.doctor.checks.training.task import enter_task_folder, overrides, read_metrics
from trainer.doctor.job import Finding, Job, Status
from trainer.run.launch import launch
from trainer.run.stopping import Stop

Inspection = Callable[[LiveRun], Iterable[Finding]]

# One step at this rate changes the model so much that an engine with the old weights stands out.
_GRPO = {"algorithm.adv_estimator": "grpo", f"{ACTOR}.optim.lr": 2e-3}


def check_fast_parts(job: Job) -> None:
    def drive(run: LiveRun) -> None:
        try:
            run.engine.sync_weights()  # The decoder is checked once it has weights.
        finally:
            for finding in fast_part_findings(run.roles):
                job.report(finding)

    _run(job, drive)


def check_step(job: Job) -> None:
    _step_and(job, [sync_findings])


def check_nccl_step(job: Job) -> None:
    """Two versions of NCCL are no fault of the machine: only this transport, which is not the default, joins them."""
    python = job.site.engine_python(str(job.check.engine))
    mismatch = nccl_mismatch(str(python), f"--{job.check.engine}-python")
    if mismatch:
        job.report(Finding(Status.SKIPPED, job.check.subject, f"needs one version of NCCL, but {mismatch}"))
    else:
        check_step(job)


def check_engine(job: Job) -> None:
    _step_and(job, [sync_findings, sleep_findings, graph_findings])


def _step_and(job: Job, inspections: Sequence[Inspection]) -> None:
    def drive(run: LiveRun) -> None:
        run.trainer.fit()
        job.report(_step_finding(job))
        for inspection in [_fall_backs, *inspections]:
            for finding in inspection(run):
                job.report(finding)

    _run(job, drive)


def _run(job: Job, drive: Callable[[LiveRun], None]) -> None:
    enter_task_folder(job)
    config = load_config(overrides(job, _GRPO))
    check_config(config)
    rollout = config.actor_rollout_ref.rollout
    launch(config, UserCode.given(), Stop(), drive=lambda trainer: drive(LiveRun.of(trainer, rollout)))


def _fall_backs(run: LiveRun) -> list[Finding]:
    """A part may fail only in this layout, or on one of these nodes."""
    return [finding for finding in fast_part_findings(run.roles) if finding.is_fault]


def _step_finding(job: Job) -> Finding:
    [metrics] = read_metrics()
    error = gradient_error()
    gap = metrics["rollout_corr/log_ppl_abs_diff"]
    detail = f"gradient error {error:.3f}, engine's log-prob gap {gap:.4f}; the limit is {TOLERANCE}"
    return Finding.judged(error < TOLERANCE and gap < TOLERANCE, job.check.subject, detail)
