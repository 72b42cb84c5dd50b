"""What counts as a credential, and what must stay as it is."""

import dataclasses
import json
from urllib.parse import quote

import pytest

from configs.errors import summarize
from configs.schema import RewardConfig, RewardFunctionConfig
from configs.secrets import masker, secret_values, shareable_settings, watch
from tests.support.agents import byte_tokenizer
from tests.support.sessions import scored
from trainer.tracking.dumps import Dumper

KEY = "sk-live/9f8e+7d6c5b4a3210"


def with_kwargs(kwargs):
    """As stored. The process knows their credentials afterwards."""
    config = RewardConfig(custom_reward_function=RewardFunctionConfig(reward_kwargs=kwargs))
    watch(secret_values(config))
    return shareable_settings(config)["custom_reward_function"]["reward_kwargs"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("database", "postgresql+psycopg2://u:PLANTED9@db/x"),
        ("database", "jdbc:mysql://db/x?user=u&password=PLANTED9"),
        ("database", "redis://:p@PLANTED9@db"),
        ("database", "host=db password=PLANTED9"),
        ("database", "host=db password='a PLANTED9'"),
        ("database", "Server=db;Uid=u;Pwd=PLANTED9;"),
        ("storage", "AccountName=a;AccountKey=PLANTED9"),
        ("command", "curl -H 'Authorization: Bearer PLANTED9' https://host"),
        ("options", '{"api_key": "PLANTED9"}'),
        ("api_key_2", "PLANTED9"),
        ("API_KEY_PROD", "PLANTED9"),
        ("database", "postgresql://u:PLANTED9@tcp(db:3306)/x"),
        ("database", "u:PLANTED9@tcp(db:3306)/x"),
        ("database", "u:PLANTED9@/x"),
        ("database", "u:PLANTED9@db:3306"),
        ("command", "psql --password PLANTED9 --host db"),
        ("command", "fetch --db-password 'a PLANTED9'"),
        ("command", "fetch --token=PLANTED9"),
        *[(name, "PLANTED9") for name in ("db_pw", "dbPw", "github_pat", "GH_PAT_2", "token_prod", "key_staging")],
        ("token2", "PLANTED9"),
        ("db_pass", "PLANTED9"),
        ("api_keys", "OTHER1234,PLANTED9"),
        ("headers", {"Cookie": "theme=dark; session=PLANTED9"}),
        ("headers", [["X-Api-Key", "PLANTED9"]]),
    ],
)
def test_a_credential_is_neither_stored_nor_logged(name, value):
    assert "PLANTED9" not in json.dumps(with_kwargs({name: value}))
    assert "PLANTED9" not in masker().in_log(f"refused {value!r}")
    assert "@PLANTED9" in value or masker().in_log("refused PLANTED9.") == "refused ***."


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ("postgresql://u:PWgg/77@db/x", "postgresql://***@db/x"),
        ("redis://:/a/b@c@db/0", "redis://***@db/0"),
        ("https://u:PW@host/a@b", "https://***@host/a@b"),
        ("u:PW/77@tcp(db:3306)/x", "***@tcp(db:3306)/x"),
        (["psql", "--password", "X", "--host", "db"], ["psql", "--password", "***", "--host", "db"]),
    ],
)
def test_a_password_is_masked_whole_and_what_surrounds_it_stays(value, stored):
    assert with_kwargs({"target": value}) == {"target": stored}


def test_ordinary_settings_stay():
    ordinary = {
        "max_tokens": 100,
        "max_tokens_test": 100,
        "token_budget": "large",
        "eos_token": "</s>",
        "pw_weight": 0.5,
        "answer_pat": "[0-9]+",
        "github_path": "a/b",
        "urls": ["https://host:8000/a@b", "http://[::1]:8000/a@b", "http://host:{port}/a@b", "git@host:a/b"],
        "image": "python:3.11@sha256:12ab34",
        "command": "run --max-tokens 5 --password-file p.txt --no-password --tokenizer gpt2",
    }
    assert with_kwargs(ordinary) == ordinary


def test_a_number_is_masked_only_under_a_credentials_name():
    harmless = {"max_tokens": 100, "num_keys": 3, "use_api_key": True, "eos_token": "</s>", "api_key_env": "NAME"}
    assert with_kwargs({"password": 4711, **harmless}) == {"password": "***", **harmless}


@pytest.mark.parametrize(
    "kwargs",
    [
        {"password": 12345678},
        {"password": "elephant"},
        {"password": "password123"},
        {"answer_key": "ground_truth"},
        {"stop_token": "</final_answer>"},
        {"secret": "flag{3a9f8e7d6c5b}"},
        {"password_prompt": "Enter the password, please!"},
    ],
)
def test_a_value_that_may_be_part_of_the_task_reaches_models_and_rewards_unchanged(kwargs):
    with_kwargs(kwargs)
    [value] = kwargs.values()
    mask, result = masker(), {"pred": value, "text": f"It is {value}."}
    assert mask.throughout(result, mask.in_input) == result


def test_an_error_hides_every_spelling_and_a_key_that_was_cut(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    monkeypatch.setenv("DATABASE_URL", "postgres://u:pw4database@db/x")
    monkeypatch.setenv("ANSWER_KEY", "solution")
    text = f"no solution: /{quote(KEY, safe='')} {KEY[:15]}... pw4database http://h/?q=oak&apikey=unheard"
    assert summarize(OSError(text)) == "OSError: no solution: /*** ***... *** http://h/?q=oak&apikey=***"


def test_a_dump_hides_a_key_in_text_and_in_ids_and_its_spans_follow(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    tokenizer = byte_tokenizer()
    said, inserted = tokenizer.encode(f"I use {KEY}."), tokenizer.encode("fine")
    mask = [1] * len(said) + [0] * len(inserted)
    session = scored("a", 0, 1, [said + inserted], extras={KEY: [KEY]}, masks=[mask], metadata={"stop_reason": KEY})
    session = dataclasses.replace(session, row=dataclasses.replace(session.row, ground_truth={"key": KEY}))
    [line] = Dumper(tokenizer, with_token_ids=True).lines(1, [session])
    assert KEY not in json.dumps(line) and line["response_ids"] is None and line["prompt_ids"] == [2, 7, 8]
    assert (line["output"], line["inserted_spans"]) == ("I use ***.fine", [(10, 14)])
