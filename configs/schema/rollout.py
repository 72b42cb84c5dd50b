"""The `actor_rollout_ref.rollout` section."""

from dataclasses import dataclass
from typing import Literal

from configs.schema.models import LogProbPassConfig
from configs.schema.setting import setting


@dataclass(frozen=True)
class SamplingConfig:
    n: int = setting(1, "Responses per prompt", at_least=1)
    temperature: float = setting(1.0, "0 is greedy", at_least=0)
    top_k: int = setting(-1, "Keep the k likeliest tokens; -1 or 0: all", at_least=-1)
    top_p: float = setting(1.0, "Keep the likeliest tokens that add up to this", above=0, at_most=1)
    do_sample: bool | None = setting(None, "false is greedy whatever the temperature; null: the temperature decides")

    @property
    def sampling_temperature(self) -> float:
        return 0.0 if self.do_sample is False else self.temperature


@dataclass(frozen=True)
class AgentConfig:
    num_workers: int | None = setting(None, "Agent processes; null: one per 8 cores, from 1 to 8", at_least=1)


@dataclass(frozen=True)
class RolloutConfig(LogProbPassConfig, SamplingConfig):
    name: Literal["embedded"] = setting("embedded", "The engine that generates")
    seed: int = setting(42, "Each request's seed follows from this, the step and the row", at_least=0)
    repetition_penalty: float = setting(1.0, "On the tokens of prompt and response; 1 is off", above=0)
    ignore_eos: bool = setting(False, "Generate up to the length limit")
    prompt_length: int = setting(512, "Limit on a prompt; the smaller of this and the data limit holds", at_least=1)
    response_length: int = setting(512, "Limit on a response", at_least=1)
    max_model_len: int | None = setting(None, "Limit on both together; null: the model's position limit", at_least=2)
    max_num_seqs: int = setting(256, "Responses that one replica decodes at once", at_least=1)
    max_num_batched_tokens: int = setting(8192, "Prompt tokens that one replica prefills at once", at_least=1)
    tensor_model_parallel_size: int = setting(1, "The embedded engine runs one replica per device", at_least=1)
    data_parallel_size: int = setting(1, "Likewise", at_least=1)
    pipeline_model_parallel_size: int = setting(1, "Likewise", at_least=1)
    val_kwargs: SamplingConfig = SamplingConfig(temperature=0.0)
    agent: AgentConfig = AgentConfig()
