"""A GRPO step, and then a look at the run while its models and its engine are still up."""

from collections.abc import Callable, Iterable, Sequence

from configs.checks import check_config
from configs.compose import load_config
from configs.sections import ACTOR
from trainer.doctor.checks.training.engine import TOLERANCE, graph_rows, sleep_rows, sync_rows
from trainer.doctor.checks.training.plain import gradient_error
from trainer.doctor.checks.training.task import enter_task_folder, overrides, read_metrics
from trainer.doctor.job import Job, Row
from trainer.fit import Trainer
from trainer.launch import run
from trainer.stopping import Stop

Inspection = Callable[[Trainer], Iterable[Row]]

# One step at this rate changes the model so much that an engine with the old weights stands out.
_GRPO = {"algorithm.adv_estimator": "grpo", f"{ACTOR}.optim.lr": 2e-3}


def check_step(job: Job) -> None:
    _step_and(job, [sync_rows])


def check_engine(job: Job) -> None:
    _step_and(job, [sync_rows, sleep_rows, graph_rows])


def _step_and(job: Job, inspections: Sequence[Inspection]) -> None:
    enter_task_folder(job)
    config = load_config(overrides(job, _GRPO))
    check_config(config)

    def drive(trainer: Trainer) -> None:
        trainer.fit()
        job.report(_step_row(job))
        for inspection in inspections:
            for row in inspection(trainer):
                job.report(row)

    run(config, Stop(), drive)


def _step_row(job: Job) -> Row:
    [metrics] = read_metrics()
    error, gap = gradient_error(), metrics["rollout_corr/log_ppl_abs_diff"]
    detail = f"gradient error {error:.3f}, engine's log-prob gap {gap:.4f}; the limit is {TOLERANCE}"
    return Row.judged(error < TOLERANCE and gap < TOLERANCE, job.check.subject, detail)
