"""Checks on `model.mtp`. Those that need the model's files are in `rollout.engines.servers.drafts`."""

from collections.abc import Iterator

from configs.checks.switch import Switch
from configs.roles import EngineSpec
from configs.schema import Config, MtpConfig
from configs.sections import ACTOR, MTP, ROLLOUT

_OR_NO_DRAFTS = f"or set {MTP}.enable_rollout=false."


def speculation_problems(engine: EngineSpec) -> Iterator[str]:
    rollout = engine.config
    mtp = engine.mtp
    if not mtp.is_on:
        return
    if rollout.name == "embedded":
        if mtp.uses_draft_layers(rollout.name):
            yield (
                f"{MTP}.method=mtp needs a server: the embedded engine does not run a checkpoint's draft layers. "
                f"Set {MTP}.method=ngram, or set {ROLLOUT}.name to vllm or sglang."
            )
        return
    if rollout.pipeline_model_parallel_size > 1:
        yield (
            f"{MTP}.enable_rollout is not supported with pipeline stages on {rollout.name}. "
            f"Set {ROLLOUT}.pipeline_model_parallel_size=1, {_OR_NO_DRAFTS}"
        )
    if rollout.name == "sglang":
        yield from _sglang_problems(engine)


def _sglang_problems(engine: EngineSpec) -> Iterator[str]:
    if engine.config.replay_top_p and engine.config.narrows_sampling:
        yield (
            f"{ROLLOUT}.replay_top_p needs the sets of kept tokens, and sglang returns none with drafts. "
            f"Turn it off, {_OR_NO_DRAFTS}"
        )
    if engine.records_routes:
        # It files routes by cache slot, and leaves them behind when it moves an accepted branch to other slots.
        yield f"{ACTOR}.router_replay.mode=R3 is not supported with drafts on sglang. Use R2, {_OR_NO_DRAFTS}"
    if engine.mtp.uses_draft_layers("sglang"):
        yield from _tree_problems(engine.mtp)


def _tree_problems(mtp: MtpConfig) -> Iterator[str]:
    steps = mtp.speculative_num_steps
    branches = mtp.speculative_eagle_topk
    most = 1 + branches + (steps - 1) * branches**2  # The last sampled token, and all candidates of all passes.
    size = mtp.speculative_num_draft_tokens
    if size > most or (branches == 1 and size != most):
        yield (
            f"{MTP}.speculative_num_draft_tokens={size} does not fit speculative_num_steps={steps} and "
            f"speculative_eagle_topk={branches}. Set it to {most}{' or less' if branches > 1 else ''}."
        )


def speculation_switches(config: Config) -> Iterator[Switch]:
    mtp = config.actor_rollout_ref.model.mtp
    engine = config.actor_rollout_ref.rollout.name
    of_sglang = f"{MTP}.speculative_"
    length = f"{MTP}.num_speculative_tokens"
    if not mtp.is_on:
        reason = "mtp.enable is false" if mtp.enable_rollout else "mtp.enable_rollout is false"
        yield Switch(True, reason, [f"{MTP}.enable_rollout", f"{MTP}.method", length, of_sglang])
        return
    yield Switch(engine != "sglang", "the engine is not sglang", [of_sglang])
    yield Switch(engine == "sglang", "sglang reads speculative_num_draft_tokens instead", [length])
    of_layers = [f"{of_sglang}num_steps", f"{of_sglang}eagle_topk"]
    yield Switch(engine == "sglang" and not mtp.uses_draft_layers(engine), "the drafts are n-grams", of_layers)
