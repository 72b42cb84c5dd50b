"""Picks the rule by the data source."""

import contextlib
import functools
import importlib
from typing import Any

from configs.schema import SandboxFusionConfig
from reward.verifiers import code
from reward.verifiers.registry import known_sources, verifier_for
from trainer.verl_adapter.calling import wait_for
from trainer.verl_adapter.scorers import gsm8k, math_dapo, math_reward
from workers.sandbox.program import Sandbox

# The other sources are scored by the built-in verifiers.
_OWN_RULES: dict[str, Any] = {
    "reward.verifiers.gsm8k": gsm8k,
    "reward.verifiers.boxed": math_reward,
    "reward.verifiers.dapo": math_dapo,
}


def default_compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    sandbox_fusion_url: str | None = None,
    concurrent_semaphore: Any = None,
    memory_limit_mb: int | None = None,
    **kwargs: Any,
) -> Any:
    """A float, or for DAPO's sources a dict."""
    verifier = verifier_for(data_source)
    if verifier is None:
        raise NotImplementedError(f"There is no scorer for the data source {data_source!r}, only {known_sources()}.")
    if verifier in _OWN_RULES:
        return _OWN_RULES[verifier].compute_score(solution_str, ground_truth)
    if verifier != code.__name__:
        return float(importlib.import_module(verifier).compute_score(solution_str, ground_truth)["score"])
    with concurrent_semaphore or contextlib.nullcontext():
        sandbox = _sandbox(sandbox_fusion_url, memory_limit_mb or SandboxFusionConfig.memory_limit_mb)
        return float(wait_for(code.compute_score(solution_str, ground_truth, sandbox))["score"])


_default_compute_score = default_compute_score


@functools.cache
def _sandbox(url: str | None, memory_limit_mb: int) -> Sandbox:
    from workers.sandbox.choose import open_sandbox, require_sandbox

    sandbox = open_sandbox(SandboxFusionConfig(url=url or None, memory_limit_mb=memory_limit_mb))
    wait_for(require_sandbox(sandbox))
    return sandbox
