import asyncio
import json
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from configs.schema import DataConfig
from configs.schema.reward import SandboxFusionConfig
from reward.verifiers.code import check_ground_truth, compute_score
from trainer.data.rows import load_rows
from workers.sandbox.choose import open_sandbox
from workers.sandbox.program import Execution, SandboxOutage

ADD = "def add(a, b):\n    return a + b"
ONE_CASE = {"inputs": [""], "outputs": ["1"]}


@pytest.fixture(scope="module")
def score(bubblewrap):
    sandbox = open_sandbox(SandboxFusionConfig())
    return lambda code, truth: asyncio.run(compute_score(f"So:\n```python\n{code}\n```", truth, sandbox))["score"]


class Echo:
    """Records programs, and prints their input."""

    concurrency = 1

    def __init__(self, outcome="finished"):
        self.outcome, self.programs = outcome, []

    async def run(self, code, stdin=""):
        if self.outcome == "outage":
            raise SandboxOutage("down")
        self.programs.append(code)
        return Execution(self.outcome, stdin, "")

    def score(self, truth, response="```python\npass\n```"):
        return asyncio.run(compute_score(response, truth, self))


@pytest.mark.parametrize(
    ("response", "programs"),
    [
        ("```python\na\n```\n```python\nb\n```\n```text\nc\n```", ["b\n"]),
        ("```\na\n```\n```\nb\n```", ["a\n"]),
        ("Use ``` fences:\n  ```Py\n  a\n  ```", ["a\n"]),
        ("```python\ncut", ["cut"]),
        ("print(1)", []),
        ("```python\n```", []),
    ],
)
def test_which_block_is_the_program(response, programs):
    sandbox = Echo()
    assert sandbox.score({"inputs": ["1"], "outputs": ["1"]}, response)["acc"] == bool(programs)
    assert sandbox.programs == programs


@pytest.mark.parametrize(
    ("failing", "rate", "runs"), [((), 1, 30), ((10,), 10 / 11, 11), ((29,), 29 / 30, 30), ((0, 1, 2), 0.7, 10)]
)
def test_cases_after_the_tenth_run_until_one_fails(failing, rate, runs):
    sandbox = Echo()
    truth = {"inputs": ["1"] * 30, "outputs": ["2" if case in failing else "1" for case in range(30)]}
    assert sandbox.score(truth) == {"score": rate, "acc": not failing}
    assert len(sandbox.programs) == runs


HUGE = "1" + "0" * 5000


@pytest.mark.parametrize(
    ("code", "truth"),
    [
        ("def f(n): return 10**n + {}", f'{{"fn_name": "f", "inputs": [[5000]], "outputs": [{HUGE}]}}'),
        ("def f(n): return 10**n + {}", {"fn_name": "f", "inputs": [[5000]], "outputs": [[10**5000]]}),
        ("def f(n): return 10**n + {}", {"fn_name": "f", "inputs": ["5000"], "outputs": [HUGE]}),
        ("def f(n): return len(str(n)) + {}", {"fn_name": "f", "inputs": [HUGE], "outputs": [5001]}),
        ("print(10 ** int(input()) + {})", f'{{"inputs": ["5000"], "outputs": [{HUGE}]}}'),
    ],
    ids=["JSON number", "int", "text", "argument", "printed"],
)
def test_numbers_of_thousands_of_digits(score, code, truth):
    limit = sys.get_int_max_str_digits()
    check_ground_truth(truth)
    assert [score(code.format(error), truth) for error in (0, 1)] == [1, 0]
    assert sys.get_int_max_str_digits() == limit


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_such_a_number_comes_through_a_data_file(suffix, score, tmp_path):
    reward_model = f'{{"ground_truth": {{"fn_name": "f", "inputs": [[5000]], "outputs": [{HUGE}]}}}}'
    line = f'{{"prompt": "Write f.", "data_source": "apps", "reward_model": {reward_model}}}'
    cell = reward_model.replace('"', '""')
    texts = {".jsonl": line, ".json": f"[{line}]", ".csv": f'prompt,data_source,reward_model\nWrite f.,apps,"{cell}"'}
    path = tmp_path / f"rows{suffix}"
    if suffix == ".parquet":
        columns = {
            "prompt": ["Write f."],
            "data_source": ["apps"],
            "reward_model": pa.array([reward_model], pa.json_()),
        }
        pq.write_table(pa.table(columns), path)
    else:
        path.write_text(texts[suffix])
    [row] = load_rows(DataConfig(train_files=(str(path),)), "train")
    truth = pickle.loads(pickle.dumps(row.ground_truth))  # As it reaches a scoring process.
    assert [score(f"def f(n): return 10**n + {error}", truth) for error in (0, 1)] == [1, 0]
    assert str(truth["outputs"]) == f"[{HUGE}]"


@pytest.mark.parametrize(
    ("printed", "expected", "passes"),
    [("a \nb\n\n", "a\r\nb", True), (["1 2", "3"], [[1, 2], 3], True), ("a b", "a\nb", False), ("a", "", False)],
)
def test_how_output_is_compared(printed, expected, passes):
    assert Echo().score({"inputs": [printed], "outputs": [expected]})["acc"] == passes


@pytest.mark.parametrize("outcome", ["failed", "timeout", "output_limit"])
def test_right_output_from_a_program_that_did_not_finish_fails(outcome):
    assert Echo(outcome).score({"inputs": ["1"], "outputs": ["1"]})["score"] == 0


def test_an_outage_is_no_score():
    with pytest.raises(SandboxOutage):
        Echo("outage").score(ONE_CASE)


def test_stdin_cases(score):
    truth = json.dumps({"inputs": ["1\n2\n", ["3", "4"], "x"], "outputs": ["3\n", ["7"], ""]})
    assert score("if __name__ == '__main__': print(int(input()) + int(input()))", truth) == 2 / 3


@pytest.mark.parametrize(
    ("code", "given", "expected", "passes"),
    [
        (ADD, "1\n2", "3", True),
        (ADD, "[1]\n[2]", "[1,2]", True),
        (ADD, '"a"\n"b"', "ab", True),
        (ADD, [1, 2], [3], True),
        (ADD, np.array([1, 2]), np.int64(3), True),
        (ADD, [1, 2], 4, False),
        (ADD, [1, -1], [], False),
        ("class Solution:\n    def add(self, a: List[int]): return pow(2, 3, 5), Counter(a)[1]", [[1]], [3, 1], True),
        (f"from __future__ import annotations\n{ADD}\nprint('x')\nif __name__ == '__main__': input()", [1, 2], 3, True),
        ("pass", [1, 2], 3, False),  # Not operator.add, which is imported for it.
        ("print(3); exit()", [1, 2], 3, False),
        ("class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()", [1, 2], 3, False),
    ],
)
def test_function_cases(score, code, given, expected, passes):
    assert score(code, {"fn_name": "add", "inputs": [given], "outputs": [expected]}) == passes


@pytest.mark.parametrize(
    ("code", "rate"),
    [
        (ADD, 1),
        ("def add(a, b): return 3", 0.5),
        ("import sys; sys.exit(0)", 0),
        ("import os\ndef add(a, b): os._exit(0)", 0),
        ("import atexit, os; atexit.register(os._exit, 0)", 0),
        ("print(open(__file__).read()); exit()", 0),
        ("if False: \\", 0),
    ],
)
def test_assert_cases(score, code, rate):
    assert score(code, {"assert_case": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}) == rate


def test_a_snippets_output_is_checked_when_one_is_expected(score):
    assert score(ADD, {"assert_case": ["print(add(1, 2))"] * 2, "outputs": ["3", "4"]}) == 0.5


def test_rows_of_one_parquet_column(score):
    truths = [
        ONE_CASE,
        {"fn_name": "add", "inputs": ["1\n2"], "outputs": ["3"]},
        {"fn_name": "add", "assert_case": ["assert add(1, 2) == 3"]},
    ]
    assert [score(f"{ADD}\nprint(1)", truth) for truth in pa.array(truths).to_pylist()] == [1, 1, 1]


@pytest.mark.parametrize(
    "truth",
    [
        *(None, "42", "{", {}),
        {"inputs": [], "outputs": [], "assert_case": [""]},
        {"inputs": ["1"], "outputs": None},
        {"inputs": ["1"], "outputs": [None]},
        {"inputs": ["1"] * 11, "outputs": ["1"] * 12},
        {"inputs": "1", "outputs": "1"},
        {"inputs": [b"1"], "outputs": ["1"]},
        {"assert_case": [1]},
        {**ONE_CASE, "fn_name": "a b"},
        {"fn_name": "f", "inputs": ["no json"], "outputs": ["1"]},
    ],
)
def test_an_unusable_truth_is_refused(truth):
    with pytest.raises(ValueError, match=r"ground truth.* must be"):
        check_ground_truth(truth)
