"""Prepares the curriculum's recipe: a pool of prompts that are mostly too easy or too hard, and a tiny model for it.

The model is trained here, from random weights. It is taught the sums of two digits, is never shown a product of larger
numbers, and is taught the times tables badly: more often than not with the neighbouring multiple. So only the times
tables, an eighth of the pool, have anything for RL to teach. Validation asks for them in a wording that RL never sees.
"""

import itertools
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from trainer.prepare.rows import write_rows

TRAINING_WORDINGS = ["Compute", "Find", "Give"]
VALIDATION_WORDING = "Say"
EASY_ROWS = HARD_ROWS = 112
TAUGHT_RIGHT = 0.3  # Of the lessons in a product of the times tables.
STEPS = 400
BATCH = 96
RATE = 5e-3

_WORDINGS = [*TRAINING_WORDINGS, VALIDATION_WORDING]
_VOCABULARY = ["<end>", "<unk>", *"0123456789 +*=", *_WORDINGS]
_SUMS = list(itertools.product(range(10), repeat=2))
_TABLES = list(itertools.product(range(2, 10), range(2, 6)))
_IGNORED = -100


def make(folder: Path) -> None:
    draws = random.Random(0)
    sums = draws.sample(list(itertools.product(TRAINING_WORDINGS, _SUMS)), EASY_ROWS)
    large = draws.sample(list(itertools.product(range(32, 100), repeat=2)), HARD_ROWS)
    rows = [(f"{wording} {a}+{b}=", str(a + b)) for wording, (a, b) in sums]
    rows += [(f"{draws.choice(TRAINING_WORDINGS)} {a}*{b}=", str(a * b)) for a, b in [*_TABLES, *large]]
    draws.shuffle(rows)
    write_rows(folder / "train.jsonl", "tables", rows)
    write_rows(folder / "test.jsonl", "tables", [(f"{VALIDATION_WORDING} {a}*{b}=", str(a * b)) for a, b in _TABLES])
    tokenizer = _tokenizer()
    tokenizer.save_pretrained(folder / "model")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _taught_model(tokenizer).save_pretrained(folder / "model")


def _tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(_VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z]+|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def _lessons() -> list[tuple[str, int, float]]:
    """Each is a question, an answer, and how often it is taught."""
    lessons = []
    for wording in _WORDINGS:
        lessons += [(f"{wording} {a}+{b}=", a + b, 1.0) for a, b in _SUMS]
        for a, b in _TABLES:
            slip = a if (a + b) % 2 else -a
            lessons.append((f"{wording} {a}*{b}=", a * b, 2 * TAUGHT_RIGHT))
            lessons.append((f"{wording} {a}*{b}=", a * b + slip, 2 * (1 - TAUGHT_RIGHT)))
    return lessons


def _taught_model(tokenizer: Any) -> Any:
    lessons = _lessons()
    ids = torch.zeros(len(lessons), 9, dtype=torch.long)
    labels = torch.full_like(ids, _IGNORED)
    for number, (question, answer, _) in enumerate(lessons):
        asked = tokenizer.encode(question)
        whole = torch.tensor([*asked, *tokenizer.encode(str(answer)), tokenizer.eos_token_id])
        ids[number, : len(whole)] = whole
        labels[number, len(asked) : len(whole)] = whole[len(asked) :]
    weights = torch.tensor([weight for _, _, weight in lessons])

    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "vocab_size": len(_VOCABULARY), "max_position_embeddings": 64}
    config = transformers.LlamaConfig(**sizes, initializer_range=0.1, bos_token_id=None, eos_token_id=0)
    model: Any = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        chosen = torch.multinomial(weights, BATCH, replacement=True)
        model(input_ids=ids[chosen], labels=labels[chosen], use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model
