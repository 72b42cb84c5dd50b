"""Which keys belong to something that is switched off."""

from collections.abc import Iterator

from configs.checks.algorithm import algorithm_switches
from configs.checks.distillation import distillation_switches
from configs.checks.long_tail import long_tail_switches
from configs.checks.speculation import speculation_switches
from configs.checks.switch import Switch
from configs.schema import Config, PassLimits, PoolConfig, RolloutConfig, ServerConfig
from configs.schema.data import SUPERVISED_KEYS
from configs.schema.setting import keys_of
from configs.sections import ACTOR, CRITIC, MODEL, REFERENCE, ROLLOUT

_LORA_KEYS = ("lora_alpha", "lora_init", "target_modules", "exclude_modules")
_CRITIC_KEYS = ("optim.", "cliprange_value", "model.lora_rank", "enable_resource_pool", "tensor_", "pipeline_")
_CRITIC_KEYS_OF_EXPERTS = ("expert_", "moe_", "model.freeze_moe_router")


def pool_sections(config: Config) -> list[tuple[str, PoolConfig]]:
    roles = config.actor_rollout_ref
    return [(ROLLOUT, roles.rollout), (REFERENCE, roles.ref), (CRITIC, config.critic)]


def pass_limits_by_prefix(config: Config) -> dict[str, PassLimits]:
    """By how their keys begin."""
    roles = config.actor_rollout_ref
    return {
        f"{ACTOR}.ppo": roles.actor.pass_limits,
        f"{CRITIC}.ppo": config.critic.pass_limits,
        f"{REFERENCE}.log_prob": roles.ref.pass_limits,
        f"{ROLLOUT}.log_prob": roles.rollout.pass_limits,
        **{f"{section}.log_prob": teacher.pass_limits for section, teacher in config.distillation.teachers.items()},
    }


def is_idle(config: Config, path: str) -> bool:
    if path.startswith(tuple(_quietly_idle_prefixes(config))):
        return True
    return any(switch.idles(path) for switch in switches(config))


def switches(config: Config) -> Iterator[Switch]:
    """Those whose keys get a warning if they are set in vain."""
    rollout = config.actor_rollout_ref.rollout
    yield Switch(rollout.name == "embedded", "the engine is embedded", _server_keys(rollout))
    reads_dialogues = config.trainer.supervised or config.data.custom_cls.path is not None  # A class may read any key.
    yield Switch(not reads_dialogues, "training is not supervised", [f"data.{name}" for name in SUPERVISED_KEYS])
    yield from algorithm_switches(config)
    yield from distillation_switches(config)
    yield from _lora_switches(config)
    for path, model in ((MODEL, config.actor_rollout_ref.model), (f"{CRITIC}.model", config.critic.model)):
        is_off = not model.enable_gradient_checkpointing
        yield Switch(is_off, "enable_gradient_checkpointing is false", [f"{path}.recomputed_layers"])
    yield from long_tail_switches(rollout.long_tail)
    yield from speculation_switches(config)
    yield Switch(rollout.name != "embedded", "the servers batch requests as they come", ["trainer.deterministic"])
    yield Switch(not config.trainer.keep_best.metric, "it has no metric", ["trainer.keep_best."])
    of_the_critic = [f"{CRITIC}.{name}" for name in (*_CRITIC_KEYS, *_CRITIC_KEYS_OF_EXPERTS)]
    yield Switch(not config.uses_critic, "there is no critic", of_the_critic)
    yield Switch(
        not rollout.narrows_sampling, "neither top_p nor top_k narrows the sampling", [f"{ROLLOUT}.replay_top_p"]
    )
    for path, pool in pool_sections(config):
        sizes = [f"{path}.nnodes", f"{path}.n_gpus_per_node"]
        yield Switch(not pool.enable_resource_pool, "enable_resource_pool is false", sizes)
    yield Switch(not config.uses_reference, "there is no reference", [f"{REFERENCE}.enable_resource_pool"])
    has_tools = rollout.multi_turn.tool_config_path or rollout.multi_turn.function_tool_path
    has_environment = rollout.environment.factory is not None
    yield Switch(not has_tools and not has_environment, "there are no tools", [f"{ROLLOUT}.multi_turn.enable"])
    yield Switch(not has_environment, "environment.factory is null", [f"{ROLLOUT}.environment."])
    has_turn_limit = rollout.agent.max_turn_tokens is not None
    yield Switch(not has_turn_limit, "agent.max_turn_tokens is null", [f"{ROLLOUT}.multi_turn.cut_turn_message"])
    cannot_cut = (rollout.agent.max_turn_tokens or 0) >= rollout.response_length
    yield Switch(cannot_cut, "it is not below the response limit", [f"{ROLLOUT}.agent.max_turn_tokens"])
    is_greedy = rollout.val_kwargs.sampling_temperature == 0
    yield Switch(is_greedy, "validation is greedy", [f"{ROLLOUT}.val_kwargs.top_"])


def _server_keys(rollout: RolloutConfig) -> list[str]:
    paths = []
    for key in keys_of(ServerConfig(), ROLLOUT):
        # On a pool of its own, the embedded engine is sent its weights in buckets too.
        if key.name == "checkpoint_engine" and rollout.enable_resource_pool:
            paths.append(f"{key.path}.backend")
        else:
            paths.append(key.path)
    return paths


def _lora_switches(config: Config) -> Iterator[Switch]:
    models = {MODEL: config.actor_rollout_ref.model, f"{CRITIC}.model": config.critic.model}
    for path, model in models.items():
        yield Switch(not model.uses_lora, "LoRA is off", [f"{path}.{name}" for name in _LORA_KEYS])
    for path, model in models.items():
        shape = [f"{path}.{name}" for name in (*_LORA_KEYS, "lora_rank")]
        yield Switch(bool(model.lora_adapter_path), "the adapter has its own", shape)


def _quietly_idle_prefixes(config: Config) -> Iterator[str]:
    """Of keys that launch scripts set as a matter of course, or that the reward's own checks report."""
    reward = config.reward
    if not config.uses_critic:
        yield f"{CRITIC}."
    if not config.uses_reference:
        yield f"{REFERENCE}."
    if not reward.reward_model.enable and not reward.judge.url:
        yield "reward.reward_model."
    if not reward.reward_kwargs.overlong_buffer_cfg.enable:
        yield "reward.reward_kwargs.overlong_buffer_cfg."
    for prefix, limits in pass_limits_by_prefix(config).items():
        if limits.tokens is None:
            yield f"{prefix}_max_token_len_per_gpu"
