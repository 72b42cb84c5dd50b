"""PPO with a critic, a reference and offloading, through the command, which is then run again to resume."""

import subprocess
import sys
from typing import Any

from configs.errors import LockstepError
from configs.sections import ACTOR
from trainer.doctor.checks.training.task import enter_task_folder, overrides, read_metrics
from trainer.doctor.job import Finding, Job

_PPO = {
    "algorithm.use_kl_in_reward": True,
    f"{ACTOR}.fsdp_config.param_offload": True,
    f"{ACTOR}.fsdp_config.optimizer_offload": True,
}


def check_resume(job: Job) -> None:
    enter_task_folder(job)
    first = _train(job, 1)
    problem = _problem(first, _train(job, 2))
    job.report(Finding.judged(problem is None, job.check.subject, problem or "step 2 went on from step 1"))


def _train(job: Job, steps: int) -> list[dict[str, Any]]:
    settings = overrides(job, {**_PPO, "trainer.total_training_steps": steps})
    code = subprocess.run([sys.executable, "-m", "trainer.main_ppo_sync", *settings]).returncode
    if code:
        raise LockstepError(f"The run up to step {steps} ended with code {code}.")
    return read_metrics()


def _problem(first: list[dict[str, Any]], both: list[dict[str, Any]]) -> str | None:
    if len(both) != 2 or both[0] != first[0]:
        return "the second run did not go on from the first"
    if not both[1]["critic/values/max"]:
        return "the critic's values were all 0 in step 2, as before its first update"
    if both[1]["actor/skipped_updates"]:
        return "the actor's update was skipped in step 2"
    return None
