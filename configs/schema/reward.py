"""The `reward` section."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from configs.schema.models import ModelConfig, PoolConfig
from configs.schema.rollout import RolloutConfig
from configs.schema.setting import setting


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = setting(None, "A Python file, file://... or pkg://dotted.module")
    name: str = setting("compute_score", "The function in it, or a class or factory that makes one")
    reward_kwargs: Mapping[str, Any] = setting({}, "Further keyword arguments for it, or those of the factory")
    signature: Literal["verl", "trl"] | None = setting(None, "How it is called; null: as its parameters' names show")


@dataclass(frozen=True)
class RewardManagerConfig:
    name: Literal["naive", "dapo", "batch", "gdpo"] = setting(
        "naive",
        "dapo adds the overlong penalty; batch calls the function once, with lists; "
        "gdpo puts trainer.experiment_name in extra_info",
    )


@dataclass(frozen=True)
class OverlongBufferConfig:
    enable: bool = setting(False, "Penalise responses that reach into the last `len` tokens of max_resp_len")
    len: int = setting(512, "Tokens over which the penalty grows", at_least=0)
    penalty_factor: float = setting(1.0, "The penalty at max_resp_len", at_least=0)
    log: bool = setting(False, "Add the extras overlong_reward and overlong")


@dataclass(frozen=True)
class RewardManagerKwargsConfig:
    max_resp_len: int = setting(512, "The length at which the overlong penalty is whole", at_least=1)
    overlong_buffer_cfg: OverlongBufferConfig = OverlongBufferConfig()


@dataclass(frozen=True)
class RewardModelConfig(PoolConfig):
    enable: bool = setting(False, "Serve a classifier, or a generative model for a judge or a custom function")
    model_path: str | None = setting(None, "Hugging Face model id or folder, with its own tokenizer")
    trust_remote_code: bool = setting(False, "Run code that comes with the model or its tokenizer")
    label: str | None = setting(None, "The classifier's label to score by, as a name or an index; null: its only one")
    output: Literal["logit", "probability"] = setting("logit", "What is taken of that label")
    truncation: Literal["error", "auto", "left", "middle"] = setting(
        "error", "Which tokens an over-long input loses; error: none; auto: left for a classifier, middle for a judge"
    )
    rollout: RolloutConfig = field(
        default_factory=lambda: RolloutConfig(temperature=0.0, prompt_length=2048, response_length=2048)
    )

    @property
    def model(self) -> ModelConfig:
        return ModelConfig(self.model_path or "", self.trust_remote_code)


@dataclass(frozen=True)
class JudgeConfig:
    template: str | None = setting(
        None,
        "Its prompt, with {response} and any of {prompt}, {images}, {ground_truth}, {data_source}, {extra_info.NAME}",
    )
    template_path: str | None = setting(None, "A text file that holds the template")
    pattern: str = setting(
        r"(?i)\bscore\**:[ *]*(-?\d*\.?\d+)", "A regular expression. Its group is the verdict; all matches must agree"
    )
    choices: Mapping[str, Any] = setting({}, "Verdicts and their scores, in any case; if empty, a verdict is a number")
    score_range: tuple[float, float] | None = setting(None, "A number outside these two is a failure")
    accept_cut_off: bool = setting(False, "Read a reply that reached response_length; false: it is a failure")
    url: str | None = setting(None, "Base URL of an OpenAI-compatible API, such as https://host/v1; null: reward_model")
    model: str | None = setting(None, "The model's name at that URL")
    api_key_env: str | None = setting(None, "The environment variable that holds the URL's key")
    max_concurrent: int = setting(32, "Requests to that URL at once", at_least=1)
    extra_body: Mapping[str, Any] = setting({}, "Fields to add to each request to that URL; null removes a field")

    @property
    def is_set(self) -> bool:
        return self.template is not None or self.template_path is not None


@dataclass(frozen=True)
class SandboxFusionConfig:
    url: str | None = setting(None, "A Sandbox Fusion service, normally ending in /run_code; null: local bubblewrap")
    max_concurrent: int = setting(64, "Programs at once per process; locally also at most one per core", at_least=1)
    memory_limit_mb: int = setting(1024, "Memory of one program", at_least=16)
    run_timeout: float = setting(10.0, "Seconds that one program may run", above=0)
    max_retries: int = setting(2, "Further attempts when the service fails or is busy", at_least=0)
    max_processes: int = setting(32, "Processes and threads of one program, in the local sandbox", at_least=1)
    max_output_kb: int = setting(4096, "Output of one program", at_least=1)


@dataclass(frozen=True)
class ComponentConfig:
    type: Literal["builtin", "function", "batch_function", "reward_model", "judge"] | None = setting(None, "Required")
    weight: float = setting(1.0, "The reward is the weighted sum of the components that cover the row")
    data_sources: tuple[str, ...] = setting((), "Names or patterns with *; if empty, every source")
    function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
    reward_model: RewardModelConfig = field(default_factory=RewardModelConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)


@dataclass(frozen=True)
class RewardConfig:
    num_workers: int | None = setting(None, "Scoring processes; null: one per 2 cores, from 1 to 8", at_least=1)
    timeout: float = setting(300.0, "Seconds for scoring one sample, or for one call with lists", above=0)
    on_error: Literal["raise", "drop"] | float = setting(
        "raise", "When scoring fails: raise, drop (no loss, and out of the baseline), or a number as the reward"
    )
    trial_rows: int = setting(3, "Rows on which your functions are tried before the start; 0: none", at_least=0)
    validation_accuracy: bool = setting(True, "Where a model scores a row, validate with its built-in scorer too")
    components: Mapping[str, ComponentConfig] = setting(
        {}, "Named scorers, each with type, weight, data_sources, and a section function, reward_model or judge"
    )
    custom_reward_function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_kwargs: RewardManagerKwargsConfig = RewardManagerKwargsConfig()
    reward_model: RewardModelConfig = field(default_factory=RewardModelConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    sandbox_fusion: SandboxFusionConfig = SandboxFusionConfig()
