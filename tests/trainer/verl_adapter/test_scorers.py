"""verl's scorer modules give verl's results, also where the built-in verifiers are kinder."""

import asyncio

import pytest

import trainer  # noqa: F401  It serves the name below.

# isort: split
from verl.utils.reward_score import default_compute_score, gsm8k, math_dapo, math_reward, math_verify


@pytest.mark.parametrize(
    ("text", "options", "score"),
    [
        ("#### 7 #### 1,018", {}, 1.0),
        ("#### 1018.", {}, 0.0),
        ("#### 1018.0", {"format_score": 0.1}, 0.1),
        ("it is 1018", {"format_score": 0.1}, 0.0),
        ("it is 1018 .", {"method": "flexible", "score": 2.0}, 2.0),
        ("it is 1,018", {"method": "flexible"}, 0.0),
        ("#### 1018" + " " * 300, {}, 0.0),
    ],
)
def test_gsm8k(text, options, score):
    assert gsm8k.compute_score(text, "1018", **options) == score


@pytest.mark.parametrize(
    ("text", "truth", "score"),
    [
        (r"\boxed{1} or \boxed{x = \dfrac12}", "0.5", 1.0),
        (r"$\boxed 3/4$", r"\frac{3}{4}", 1.0),
        (r"\boxed{\left(.25, \sqrt3\right)}", r"(.25,\sqrt{3})", 1.0),
        (r"\boxed{90^\circ \text{ exactly}}", "90", 1.0),
        (r"\boxed{\frac1{20}}", r"\frac{1}{20}", 1.0),
        (r"\boxed{2.0}", "2", 0.0),
        (r"\boxed{2", "2", 0.0),
        (r"\fbox{2}", "2", 0.0),
    ],
)
def test_math(text, truth, score):
    assert math_reward.compute_score(text, truth) == score


@pytest.mark.parametrize(
    ("text", "options", "right", "pred"),
    [
        ("answer: 1\nANSWER : x = $1,200$ dollars\n", {}, True, "1200"),
        (r"Answer: \boxed{\text{1200}}", {}, True, "1200"),
        (r"Answer: \frac12", {}, False, r"\frac{1}{2}"),
        (r"so \boxed{1200}", {}, True, "1200"),
        (r"Answer: \boxed{1,200}", {"strict_box_verify": True}, False, "1,200"),
        (r"\boxed{1200}" + "." * 100, {}, False, "[INVALID]"),
    ],
)
def test_dapo(text, options, right, pred):
    assert math_dapo.compute_score(text, "1200", **options) == {"score": 2.0 * right - 1, "acc": right, "pred": pred}


def test_boxes_come_with_their_command():
    for module in (math_reward, math_dapo):
        assert (box := module.last_boxed_only_string(r"\boxed{1} \boxed{a^{2}} b")) == r"\boxed{a^{2}}"
        assert module.remove_boxed(box) == "a^{2}" and module.last_boxed_only_string("none") is None


def test_math_verify():
    assert [math_verify.compute_score(f"So it is ${each}$.", r"\frac{1}{2}") for each in ("0.5", "3")] == [1.0, 0.0]


def test_the_default_goes_by_the_data_source():
    assert default_compute_score("openai/gsm8k", "#### 4", "4") == 1.0
    assert default_compute_score("aime24", "Answer: 5", "4") == {"score": -1.0, "acc": False, "pred": "5"}
    assert default_compute_score("searchR1_nq", "<answer>The Cat</answer>", {"target": ["cat"]}) == 1.0
    with pytest.raises(NotImplementedError, match="'toy'"):
        default_compute_score("toy", "", "")


def test_the_default_runs_code_in_the_sandbox_even_from_an_async_function(bubblewrap):
    async def compute_score():
        return default_compute_score("apps", "```python\nprint(input())\n```", {"inputs": [1, 2], "outputs": [1, 3]})

    assert asyncio.run(compute_score()) == 0.5
