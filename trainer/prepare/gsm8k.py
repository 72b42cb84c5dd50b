"""GSM8K (Cobbe et al. 2021, MIT licence), with the prompts that verl gives it."""

from trainer.prepare.published import Published


def _after_hashes(worked: str) -> str | None:
    return worked.rpartition("####")[2].strip().replace(",", "") if "####" in worked else None


INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
make = Published("openai/gsm8k:main", ("question", "answer"), INSTRUCTION, _after_hashes).make
