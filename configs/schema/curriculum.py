"""The `algorithm.curriculum` section."""

from dataclasses import dataclass

from configs.schema.setting import setting


@dataclass(frozen=True)
class CurriculumConfig:
    enable: bool = setting(False, "Prefer the prompts whose recent groups differed in score")
    revisit_epochs: int = setting(10, "A prompt that was passed over for this many epochs counts as new", at_least=1)
