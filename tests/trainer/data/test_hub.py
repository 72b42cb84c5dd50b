"""Data sets that the real `datasets` library reads, from a Hub on loopback and from folders."""

from pathlib import Path

import datasets
import pytest

from configs.errors import LockstepError
from configs.schema.data import DataFile
from tests.support.hub import in_place_of_the_real_one
from trainer.data.reading.hub import HubDataset

CARD = "---\nconfigs:\n- config_name: main\n  data_dir: main\n- config_name: hard\n  data_dir: hard\n---\n"
QUIZ = ["data.prompt_template={question} {choices:letters}", "data.ground_truth_template={answer}"]


@pytest.fixture
def hub(tmp_path):
    with in_place_of_the_real_one(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def quiz(hub):
    """A table in the shape of MMLU's."""

    def quiz(*questions, answer=1):
        rows = [{"question": question, "choices": ["x", "y"], "answer": answer} for question in questions]
        return datasets.Dataset.from_list(rows).cast_column("answer", datasets.ClassLabel(names=["first", "second"]))

    return quiz


@pytest.fixture
def repository(hub, quiz):
    for name, questions in {"main/train": "abcd", "main/test": "e", "hard/train": "f", "hard/validation": "g"}.items():
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        quiz(*questions).to_parquet(f"copy/{name}.parquet")
    Path("copy/README.md").write_text(CARD)
    return hub.publish("owner/quiz", "copy")


def questions(rows):
    return "".join(row.columns["question"] for row in rows)


def test_a_data_set_by_its_configuration_and_split(repository, typed):
    entries = "owner/quiz:main@test, {path: owner/quiz, configuration: hard}, owner/quiz:main@train[:50%]+test"
    rows = typed(f"data.train_files=[{entries}]", *QUIZ)
    assert questions(rows) == "efabe"
    row = rows[1]
    assert (row.origin, row.data_source, row.ground_truth) == ("owner/quiz:hard, row 1", "owner/quiz", "second")
    assert (row.messages[0]["content"], row.columns["answer"]) == ("f A. x\nB. y", 1)
    assert questions(typed("data.val_files=[owner/quiz:main,owner/quiz:hard]", *QUIZ, split="val")) == "eg"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("owner/quiz:main@dev", r"has no split dev\. End its name in one of @train, @test"),
        ("owner/quiz:other", "'other' not found.*'main', 'hard'"),
        ("owner/quiz@train", "Config name is missing.*'main', 'hard'"),
        ("{path: owner/quiz:main, revision: v1}", "Revision 'v1' doesn't exist"),
        ("{path: copy, revision: v1}", "has no revision v1"),
        ("{path: copy/main/test.parquet, split: test}", "so it has no configuration, split or revision"),
        ("nobody/nothing", "is no file or folder here, and it cannot be loaded from the Hub"),
    ],
)
def test_what_a_data_set_lacks_is_named(entry, message, repository, typed):
    with pytest.raises(LockstepError, match=message):
        typed(f"data.train_files={entry}", *QUIZ)


def test_a_revision_is_read_or_refused_also_without_the_hub(repository, hub, quiz, typed, monkeypatch):
    def read(revision):
        return questions(typed(f"data.train_files={{path: owner/quiz:main, revision: '{revision}'}}", *QUIZ))

    quiz("z").to_parquet("copy/main/train.parquet")
    latest = hub.publish("owner/quiz", "copy")
    assert (read(repository), read("main")) == ("abcd", "z")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert read(latest) == questions(typed("data.train_files=owner/quiz:main", *QUIZ)) == "z"
    with pytest.raises(LockstepError, match=f"revision {repository} of owner/quiz, and the cache offers {latest}"):
        read(repository)


def test_a_copy_of_a_repository_is_named_by_its_folder(repository, typed):
    rows = typed(f"data.train_files=[{Path.cwd()}/copy:main@test, {{path: copy, configuration: hard}}]", *QUIZ)
    assert (questions(rows), {row.data_source for row in rows}) == ("ef", {"copy"})


def test_folders_of_save_to_disk(quiz, typed):
    datasets.DatasetDict(train=quiz("a", "b"), test=quiz("c")).save_to_disk("both")
    quiz("d").save_to_disk("one")
    rows = typed("data.train_files=[both,both@test,one]", *QUIZ)
    assert (questions(rows), [row.data_source for row in rows]) == ("abcd", ["both", "both", "both", "one"])
    with pytest.raises(LockstepError, match="holds one table, and no split test"):
        typed("data.train_files=one@test", *QUIZ)


def test_a_parquet_file_keeps_the_names_of_its_labels(quiz, typed):
    quiz("a").to_parquet("a.parquet")
    assert typed("data.train_files=a.parquet", *QUIZ)[0].ground_truth == "second"
    assert typed("data.train_files=a.parquet", QUIZ[0], "data.ground_truth_key=answer")[0].ground_truth == 1
    quiz("a", answer=-1).to_parquet("a.parquet")
    with pytest.raises(LockstepError, match=r"a\.parquet, row 1: .* the label -1 is not one of 0 to 1"):
        typed("data.train_files=a.parquet", *QUIZ)


def test_a_table_that_datasets_wrote_as_csv(quiz, typed):
    quiz("a").to_csv("a.csv")
    assert typed("data.train_files=a.csv", *QUIZ)[0].messages[0]["content"] == "a A. x\nB. y"


def test_only_what_does_not_look_like_a_path_goes_to_the_hub():
    Path("data").mkdir()
    for name in ["owner/name.jsonl", "data/absent", "absent", "rows@2.jsonl", "a/b/c", "owner/*", "data", ""]:
        assert HubDataset.of(DataFile(name)) is None, name
    assert HubDataset.of(DataFile("absent.jsonl", split="train")) is None
    assert HubDataset.of(DataFile("owner/name:a@b", revision="c")) == HubDataset("owner/name", "a", "b", "c")
    assert HubDataset.of(DataFile("imdb@test")) == HubDataset("imdb", None, "test", None)
