"""Users' data set classes."""

import json

import pytest
import torch

from configs.errors import LockstepError
from configs.schema.data import DataConfig, DatasetClassConfig
from trainer.verl_adapter.custom_rows import read_custom_records
from trainer.verl_adapter.dataset import collate_fn

CLASSES = """
import numpy as np, torch
from verl.utils.dataset.rl_dataset import RLHFDataset

class Briefed(RLHFDataset):
    def maybe_filter_out_long_prompts(self, dataframe=None):
        return super().maybe_filter_out_long_prompts(dataframe).filter(lambda row: row["level"] != 1, desc="easy")

    def _build_messages(self, example, key):
        return [{"role": "system", "content": self.config.brief}, *super()._build_messages(example, key)]

    def __getitem__(self, item):
        return super().__getitem__(item) | {"agent_name": "mine", "tools_kwargs": {"t": {"create_kwargs": {"n": item}}}}

class Mapped(RLHFDataset):
    def _read_files_and_tokenize(self):
        import datasets
        super()._read_files_and_tokenize()
        both = datasets.concatenate_datasets([self.dataframe, self.dataframe.select([0])])
        self.dataframe = both.map(lambda row: {"data_source": f"level {row['level']}"}, remove_columns=["level"])

class Plain(torch.utils.data.Dataset):
    def __init__(self, data_files, tokenizer, processor, config, max_samples):
        self.words = tokenizer

    def __len__(self):
        return 1

    def __getitem__(self, item):
        return {"raw_prompt": np.array([{"role": "user", "content": self.words}]), "input_ids": torch.ones(3)}

class Tokens(Plain):
    def __getitem__(self, item):
        return {"input_ids": torch.ones(3)}

class Broken(RLHFDataset):
    def __getitem__(self, item):
        return super().__getitem__(item) | {"share": 1 / (2 - item)}

class Growing(RLHFDataset):
    def on_batch_end(self, batch): ...
"""


@pytest.fixture
def read(tmp_path, user_code):
    (tmp_path / "my_data.py").write_text(CLASSES)
    rows = [{"prompt": [{"role": "user", "content": f"q{level}"}], "level": level} for level in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def read(name, max_samples=-1):
        chosen = DatasetClassConfig(str(tmp_path / "my_data.py"), name, {"brief": r"Use ${x} and \${y}."})
        config, files = DataConfig(shuffle=False, custom_cls=chosen), [str(tmp_path / "rows.jsonl")]
        return [each.columns for each in read_custom_records(config, files, max_samples, "data.train_files", "words")]

    return read


def test_a_subclass_filters_and_rewrites_its_rows(read):
    first, second = read("Briefed", max_samples=3)
    assert [message["content"] for message in second["prompt"]] == [r"Use ${x} and \${y}.", "q2"]
    assert (first["level"], second["agent_name"], second["index"]) == (0, "mine", 0)
    assert second["extra_info"] == {"tools_kwargs": {"t": {"create_kwargs": {"n": 1}}}}


def test_the_dataframe_is_a_dataset_of_that_library(read):
    assert [row["data_source"] for row in read("Mapped")] == [f"level {level}" for level in (0, 1, 2, 3, 0)]


def test_any_dataset_gives_its_messages_and_not_its_tokens(read):
    assert read("Plain") == [{"prompt": [{"role": "user", "content": "words"}]}]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Missing", "data.custom_cls.name is Missing, but must name a class"),
        ("Tokens", "item 0: .* Put its messages under raw_prompt"),
        ("Broken", r"(?s)data.train_files: reading Broken of .*rows.jsonl, item 2 failed.*my_data.py.*ZeroDivision"),
        ("Growing", "has on_batch_end"),
    ],
)
def test_a_class_that_cannot_be_used_is_named(name, message, read):
    with pytest.raises(LockstepError, match=message):
        read(name)


def test_collate_stacks_tensors_and_keeps_lists_whole():
    batch = collate_fn([{"ids": torch.tensor([n, n]), "words": ["a", "b"]} for n in (1, 2)])
    assert batch["ids"].tolist() == [[1, 1], [2, 2]] and batch["words"].shape == (2,)
