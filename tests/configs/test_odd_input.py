"""Overrides and config files as people write them, and what fuzzing found."""

import pytest

from configs.compose import load_config
from configs.errors import LockstepError


@pytest.mark.parametrize(
    ("value", "files"),
    [("~/a b/données (1).csv", ("~/a b/données (1).csv",)), ("[~/a.jsonl, b/*.csv]", ("~/a.jsonl", "b/*.csv"))],
)
def test_paths_need_no_quotes(value, files):
    assert load_config([f"data.train_files={value}"]).data.train_files == files


@pytest.mark.parametrize(
    "override",
    ["data.seed=" + "9" * 400, "data.seed=" + "9" * 5000, "x" * 300 + "=1", "data.seed=" + "[" * 600 + "]" * 600],
    ids=["over a float", "over an int", "long key", "deep"],
)
def test_an_absurd_override_is_refused(override):
    with pytest.raises(LockstepError):
        load_config([override])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_saved_on_windows(encoding, tmp_path):
    (tmp_path / "group").mkdir()
    for name, text in [
        ("mine", "defaults:\n  - ppo_trainer\n  - group: a\n  - _self_\ndata:\n  prompt_key: é\n"),
        ("group/a", "# @package _global_\ndata:\n  seed: 7\n"),
    ]:
        (tmp_path / f"{name}.yaml").write_text(text, encoding, newline="\r\n")
    data = load_config([], str(tmp_path), "mine").data
    assert (data.prompt_key, data.seed) == ("é", 7)
