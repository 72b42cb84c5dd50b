"""A small random model, a few prompts and a reward, and the settings of a run on them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from configs.sections import ACTOR, MODEL, ROLLOUT
from trainer.doctor.job import Job

SAMPLES = 4
# Relative to the working folder.
MODEL_FOLDER = Path("model")
RUN_FOLDER = Path("run")
DUMP_FOLDER = RUN_FOLDER / "rollouts"

_REWARD = "def compute_score(solution_str, **others):\n    return sum(map(str.isalnum, solution_str))\n"


def enter_task_folder(job: Job) -> None:
    """On a cluster it is in the shared storage, since every node reads the model and writes checkpoints."""
    folder = job.shared_folder if job.site.options.address else job.folder
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    transformers.logging.disable_progress_bar()
    _write_model(has_experts=f"{ACTOR}.expert_model_parallel_size" in job.check.settings)
    with Path("rows.jsonl").open("w") as file:
        for repeats in (4, 10, 16, 22):
            row = {"prompt": "Write. " * repeats, "data_source": "doctor", "reward_model": {"ground_truth": None}}
            print(json.dumps(row), file=file)
    Path("score.py").write_text(_REWARD)


def overrides(job: Job, extra: Mapping[str, Any]) -> list[str]:
    """One step in bf16, saved and dumped."""
    check = job.check
    site = job.site
    settings = {
        f"{MODEL}.path": str(MODEL_FOLDER),
        "data.train_files": "rows.jsonl",
        "data.train_batch_size": 4,
        "data.max_prompt_length": 200,
        "data.max_response_length": 24,
        f"{ACTOR}.ppo_max_token_len_per_gpu": 300,
        f"{ACTOR}.optim.clip_grad": 1e9,
        f"{ROLLOUT}.n": SAMPLES,
        f"{ROLLOUT}.server_python": site.engine_python(check.engine) if check.engine else None,
        f"{ROLLOUT}.agent.num_workers": 1,
        "reward.custom_reward_function.path": "score.py",
        "reward.num_workers": 1,
        "ray_kwargs.ray_init.address": site.options.ray_init["address"],
        "trainer.device": site.devices.type,
        "trainer.precision": "bf16",
        "trainer.nnodes": site.devices.nodes if check.takes_all_devices else 1,
        "trainer.n_gpus_per_node": site.devices.per_node if check.takes_all_devices else check.devices,
        "trainer.max_restarts": 0,  # A restart would hide the fault.
        "trainer.stall_seconds": site.options.timeout / 10,  # So the output of a check that hangs says where.
        "trainer.total_training_steps": 1,
        "trainer.save_freq": 1,
        "trainer.dump_token_ids": True,
        "trainer.default_local_dir": str(RUN_FOLDER),
        "trainer.rollout_data_dir": str(DUMP_FOLDER),
        **extra,
        **check.settings,
    }
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def read_metrics() -> list[dict[str, Any]]:
    """Of each step."""
    with (RUN_FOLDER / "metrics.jsonl").open() as file:
        return [json.loads(line)["data"] for line in file]


def _write_model(has_experts: bool) -> None:
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(MODEL_FOLDER)
    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 257}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True, "eos_token_id": 256}
    if has_experts:  # Each token takes them all, so that bf16 cannot route it otherwise than the plain code does.
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 4}
    config = transformers.AutoConfig.for_model("mixtral" if has_experts else "llama", **sizes, initializer_range=0.04)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(MODEL_FOLDER)
