"""Picks the sandbox, and proves at start-up that it works."""

from configs.errors import LockstepError
from configs.schema.reward import SandboxFusionConfig
from workers.sandbox.fusion import FusionSandbox
from workers.sandbox.local import LocalSandbox
from workers.sandbox.program import Sandbox, SandboxOutage

_GET_A_SANDBOX = (
    "Model-written code never runs without one. Install bubblewrap (apt install bubblewrap) and allow user namespaces "
    "(Docker and Ubuntu 24.04 forbid them by default; see docs/reference/sandbox.md), or set "
    "reward.sandbox_fusion.url to a Sandbox Fusion service."
)
_CHECK_THE_SERVICE = (
    "Check that the service is up and that reward.sandbox_fusion.url is its full address, such as "
    "http://host:8080/run_code. Or set that key to null and install bubblewrap."
)


def open_sandbox(config: SandboxFusionConfig, processes: int = 1) -> Sandbox:
    """`processes` counts those that open one, and so share the cores."""
    if config.url is None:
        return LocalSandbox(config, processes)
    return FusionSandbox(config)


async def require_sandbox(sandbox: Sandbox) -> None:
    advice = _CHECK_THE_SERVICE if isinstance(sandbox, FusionSandbox) else _GET_A_SANDBOX
    try:
        execution = await sandbox.run("print(int(input()) * 7)", "6\n")
    except SandboxOutage as outage:
        raise LockstepError(f"There is no working sandbox. {outage}\n{advice}") from None
    if execution.outcome != "finished" or execution.stdout.strip() != "42":
        raise LockstepError(
            f"There is no working sandbox. A one-line program that prints 42 ended as {execution.outcome!r} with the "
            f"output {(execution.stdout + execution.stderr)[-500:]!r}. See that reward.sandbox_fusion.memory_limit_mb "
            f"and reward.sandbox_fusion.run_timeout let Python start.\n{advice}"
        )
