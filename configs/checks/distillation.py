"""Checks on the `distillation` section."""

from collections import Counter
from collections.abc import Iterator

from configs.checks.engine import engine_problems
from configs.checks.switch import Switch
from configs.replicas import known_shape, teachers_pool
from configs.schema import Config, DistillationConfig, RolloutConfig, ServerConfig, TeacherConfig
from configs.schema.models import LogProbPassConfig, ParallelConfig
from configs.schema.setting import changed_keys, keys_of
from configs.sections import ACTOR, ROLLOUT, TEACHERS

_LOSS = "distillation.distillation_loss"
_OF_A_SERVED_TEACHER = (
    *(key.name for key in keys_of(ServerConfig()) if key.name != "checkpoint_engine"),
    *("name", "enable_prefix_caching", "enforce_eager", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size"),
)
_OF_THE_POLICY_LOSS = (
    *(f"algorithm.{name}" for name in ("adv_", "gamma", "lam", "norm_adv_", "gdpo_", "estimator_", "use_kl_", "kl_")),
    *(f"{ACTOR}.{name}" for name in ("clip_", "tau_", "entropy_", "use_kl_", "kl_", "policy_loss.", "skip_zero_")),
    "critic.enable",
    "trainer.critic_warmup",
    f"{_LOSS}.distillation_loss_coef",
)


def distillation_problems(config: Config) -> Iterator[str]:
    distillation = config.distillation
    if not distillation.enabled:
        return
    loss = distillation.distillation_loss
    if not distillation.teachers:
        yield f"distillation.enabled needs a teacher. Set {TEACHERS}.teacher_model.model_path."
    if loss.loss_mode in ("k1", "kl") and not loss.use_policy_gradient:
        yield (
            f"{_LOSS}.loss_mode={loss.loss_mode} cannot be backpropagated, as its gradient does not depend on the "
            f"teacher. Set {_LOSS}.use_policy_gradient=true, or choose k2 or k3."
        )
    if config.actor_rollout_ref.rollout.replay_top_p:
        yield f"Distillation compares whole distributions, so it is not supported with {ROLLOUT}.replay_top_p."
    yield from _key_problems(distillation)
    pool_problems = list(_pool_problems(distillation))
    yield from pool_problems
    for section, teacher in distillation.teachers.items():
        if not teacher.model_path:
            yield f"{section}.model_path is not set. Give a Hugging Face model id or folder."
        if teacher.is_served and not pool_problems:
            yield from _server_problems(config, teacher, section)
        if not teacher.is_served and teacher.inference.devices_per_replica > 1:
            yield (
                f"{section}.inference has the sizes of a server, but its name is not vllm or sglang. Set that, or "
                f"split a teacher in the trainer with {section}.tensor_model_parallel_size."
            )


def _key_problems(distillation: DistillationConfig) -> Iterator[str]:
    teachers = distillation.teachers
    if len(teachers) < 2:
        return
    for section, teacher in teachers.items():
        if teacher.key is None:
            yield f"{section}.key is not set. Give the value of the column {distillation.teacher_key} that it teaches."
    for key, count in Counter(teacher.key for teacher in teachers.values()).items():
        if key is not None and count > 1:
            yield f"{count} of {TEACHERS} have the key {key}. Give each its own."


def _pool_problems(distillation: DistillationConfig) -> Iterator[str]:
    teachers = distillation.teachers
    per_node = distillation.n_gpus_per_node
    if not distillation.nnodes:
        return
    if not per_node:
        yield "distillation.nnodes needs a distillation.n_gpus_per_node of at least 1."
        return
    sizes = {section: teacher.num_replicas * teacher.devices_per_replica for section, teacher in teachers.items()}
    is_divided = any(sizes.values()) or (len(teachers) > 1 and any(each.is_served for each in teachers.values()))
    for section, size in sizes.items() if is_divided else ():
        if not size:
            yield f"The teachers divide their pool, so {section}.num_replicas must say how much of it that one takes."
        elif size > per_node and size % per_node:
            yield f"{section}.num_replicas gives it {size} devices, which are no whole nodes of {per_node}. Change it."
    if sum(sizes.values()) > distillation.nnodes * per_node:
        yield (
            f"The teachers' num_replicas take {sum(sizes.values())} devices, but distillation.nnodes and "
            f"n_gpus_per_node give {distillation.nnodes * per_node}. Lower the first, or raise the others."
        )


def _server_problems(config: Config, teacher: TeacherConfig, section: str) -> Iterator[str]:
    inference = teacher.inference
    temperature = teacher.temperature or config.actor_rollout_ref.rollout.log_prob_temperature
    if temperature != 1:
        yield (
            f"{section} would be read at the temperature {temperature:g}, but {inference.name} scores only at 1. "
            f"Leave out {section}.inference.name, or set {section}.temperature=1 to distil across temperatures."
        )
    if inference.load_format == "dummy":
        yield f"{section}.inference.load_format=dummy would teach with random weights. Use auto."
    pool = teachers_pool(config.distillation, section) or known_shape(config.trainer)
    yield from engine_problems(inference, f"{section}.inference", pool)


def distillation_switches(config: Config) -> Iterator[Switch]:
    distillation = config.distillation
    loss = distillation.distillation_loss
    yield Switch(not distillation.enabled, "distillation.enabled is false", ["distillation."])
    if not distillation.enabled:
        return
    yield Switch(not loss.use_task_rewards, "use_task_rewards is false", _OF_THE_POLICY_LOSS)
    yield Switch(not loss.top_k, f"the loss is {loss.loss_mode}", [f"{_LOSS}.topk", f"{_LOSS}.log_prob_min_clamp"])
    yield Switch(bool(loss.top_k), "the loss teaches the teacher's own end", ["distillation.merge_end_tokens"])
    yield Switch(not loss.use_policy_gradient, "use_policy_gradient is false", [f"{_LOSS}.policy_", f"{_LOSS}.clip_"])
    yield Switch(not distillation.nnodes, "distillation.nnodes is 0", ["distillation.n_gpus_per_node"])
    yield Switch(len(distillation.teachers) < 2, "one teacher takes all rows", ["distillation.teacher_key"])


def idle_teacher_keys(distillation: DistillationConfig) -> Iterator[tuple[str, list[str]]]:
    """Reasons, each with the keys that were set in vain because of it."""
    for section, teacher in distillation.teachers.items():
        changed = changed_keys(teacher, TeacherConfig())
        of_inference = changed_keys(teacher.inference, RolloutConfig())
        if teacher.is_served:
            of_shards = {key.name for kind in (ParallelConfig(), LogProbPassConfig()) for key in keys_of(kind)}
            idle = [name for name in changed if name in {*of_shards, "fsdp_config"}]
            yield "that teacher is a server", [f"{section}.{name}" for name in idle]
            of_inference = [name for name in of_inference if name not in _OF_A_SERVED_TEACHER]
        reason = "a teacher generates nothing" if teacher.is_served else "that teacher is no server"
        yield reason, [f"{section}.inference.{name}" for name in of_inference]
        if "key" in changed and len(distillation.teachers) == 1:
            yield "one teacher takes all rows", [f"{section}.key"]
        if "num_replicas" in changed and not distillation.nnodes:
            yield "distillation.nnodes is 0", [f"{section}.num_replicas"]
