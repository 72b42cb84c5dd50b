import importlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.verifiers import boxed, dapo, geometry, gsm8k, numina, search, symbolic_process
from reward.verifiers.equality import canonical
from reward.verifiers.extraction import INVALID, last_boxed
from reward.verifiers.plain_numbers import as_number
from reward.verifiers.registry import known_sources, verifier_for
from scripts import check_verifiers

ROOT = Path(__file__).parents[2]
MATHEMATICAL = [gsm8k, boxed, dapo, numina]


@pytest.fixture(scope="module", autouse=True)
def no_child_left():
    yield
    symbolic_process.stop()


def accepts(answer, truth):
    return boxed.compute_score(f"So $\\boxed{{{answer}}}$.", truth)["acc"]


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("openai/gsm8k", "gsm8k"),
        ("HuggingFaceH4/MATH-500", "boxed"),
        ("math", "dapo"),
        ("aime2024", "dapo"),
        ("numina_cn_k12", "numina"),
        ("searchR1_nq", "search"),
        ("taco", "code"),
        ("gsm8k", None),
        ("hiyouga/geometry3k", "geometry"),
        ("hiyouga/math12k", None),
    ],
)
def test_a_source_has_its_verifier(source, module):
    assert verifier_for(source) == (module and f"reward.verifiers.{module}")


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (r"<think>half of it</think> So \boxed{\frac{\sqrt{8}}{2}}.", 1.0),
        (r"So \boxed{\sqrt 2}.", 0.9),
        (r"<think>a guess</think> \boxed{2}", 0.1),
        (r"<think>\boxed{2}</think> none", 0.0),
    ],
)
def test_geometry_weighs_the_answer_and_its_form(response, score):
    assert geometry.compute_score(response, r"\sqrt { 2 }")["score"] == pytest.approx(score)


def test_every_listed_source_has_a_module_with_both_functions():
    for name in {verifier_for(source) for source in known_sources().split(", ")} - {"reward.verifiers.code"}:
        module = importlib.import_module(name)
        assert callable(module.compute_score) and callable(module.check_ground_truth)


def test_checks_and_plain_numbers_need_no_sympy():
    code = r"""
import sys
from reward.verifiers import boxed, dapo, gsm8k, numina, registry, search, symbolic_process
boxed.check_ground_truth(r"\sqrt{2}")
assert not boxed.compute_score(r"\boxed{\frac{1}{2}}", "3")["acc"]
assert symbolic_process._child is None and not {"sympy", "math_verify"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("verifier", "response", "truth", "score", "pred"),
    [
        (gsm8k, "#### 18.", "18", 1, "18"),
        (gsm8k, "#### 18.0", 18, 1, "18"),
        (gsm8k, "#### 1800", "9 * 200 = <<9*200=1800>>1,800\n#### 1,800\n", 1, "1800"),
        (gsm8k, "#### 9", "9 * 2 = 18\n#### 18", 0, "9"),
        (gsm8k, "#### 18", np.float32(18), 1, "18"),
        (gsm8k, "#### 0.10", 0.1, 1, "0.1"),
        (gsm8k, "#### 0.0000001", 1e-7, 1, "0.0000001"),
        (gsm8k, "#### 1,000, I think", Decimal("1E3"), 1, "1000"),
        (gsm8k, "#### -1000", "-1,000", 1, "-1000"),
        (gsm8k, "#### 18\n#### 19", np.int64(18), 0, "19"),
        (gsm8k, "#### 1,8", "18", 0, INVALID),
        (gsm8k, "#### ...", "18", 0, INVALID),
        (gsm8k, "####18", "18", 0, INVALID),
        (boxed, r"\boxed{1} no, \boxed{\dfrac{2}{4}}", "0.5", 1, "0.5"),
        (boxed, r"$\boxed 7$ it is", "7", 1, "7"),
        (boxed, r"$\boxed 7$ no, \boxed {8}", "8", 1, "8"),
        (boxed, r"\boxed{7} no, \boxed{8", "7", 0, INVALID),
        (boxed, r"\boxed{}", "7", 0, INVALID),
        (boxed, "7", "7", 0, INVALID),
        (dapo, "Answer: 3\nANSWER : 034\nDone.", "34", 1, "34"),
        (dapo, "**Answer:** **34 dollars**.", 34, 1, "34"),
        (dapo, "Answer:\n\\(34\\)", "34", 1, "34"),
        (dapo, r"Answer: $\boxed{34}$", "34", 1, "34"),
        (dapo, "Answer: there are $34$ of them.", "34", 1, "34"),
        (dapo, "Answer: $34$ or $35$", "34", -1, "34, 35"),
        (dapo, "\\boxed{34}\nAnswer: 35", "34", -1, "35"),
        (dapo, r"\boxed{34}", "34", 1, "34"),
        (numina, r"The answer is 2. No: \boxed{3}", "3", 1, "3"),
        (numina, r"The final answer is $\frac{1}{3}$.", "1/3", 1, "1/3"),
        (numina, "Perhaps 3", "3", 0, INVALID),
        (search, "<answer>x</answer><answer> The  U.S.A.\n</answer>", {"target": ["US", "USA"]}, 1, "usa"),
        (search, "<answer>Paris</answer><answer>", {"target": np.array(["Paris"])}, 1, "paris"),
        (search, "<answer>Paris</answer>" * 10, {"target": "Paris"}, 1, "paris"),
        (search, "<answer>Paris</answer>" * 11, {"target": "Paris"}, 0.25, "paris"),
        (search, "<answer>Paris or Rome</answer>", {"target": "Paris"}, 0, "paris or rome"),
        (dapo, "**Final Answer:**\n$$\n\\boxed{34}\n$$", "34", 1, "34"),
        (dapo, "Answer:\n\\[\n\\boxed{34}\n\\]", "34", 1, "34"),
        (search, "<answer>the the</answer>", {"target": "The The"}, 1, "the the"),
        (search, "<answer></answer>", {"target": ["The The", ""]}, 0, INVALID),
        (search, "Paris", {"target": "Paris"}, 0, INVALID),
    ],
)
def test_a_response_gets_its_score(verifier, response, truth, score, pred):
    verifier.check_ground_truth(truth)
    assert verifier.compute_score(response, truth) == {"score": score, "acc": score > 0, "pred": pred}


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("10000", r"10,\!000"),
        (r"\frac{12}{5525}", r"\frac{12}{5,\!525}"),
        ("25", r"25\%"),
        ("90", r"90^\circ"),
        ("1.5", r"\$1.50"),
        ("15", r"15\mbox{ cm}^2"),
        (r"\sqrt{192}", r"8\sqrt{3} \text { square inches}"),
        (r"2\frac{1}{2}", "2.5"),
        ("1 1/2", "1.5"),
        ("2(3)", r"2 \cdot 3"),
        (r"\log_2(8)", r"\log_3 27"),
        (r"\frac 1 2", "0.5"),
        ("x = 5", "5"),
        ("(x+1)^2", "x^2+2x+1"),
        ("2y=4x+2", "y=2x+1"),
        ("2, 1", "1,2"),
        ("(0.5, 2)", r"\left(\frac12,2\right)"),
        ("0.5<x<1", r"\frac12<x<1"),
        (r"\begin{pmatrix}0.5\\ 1\end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 1 \end{pmatrix}"),
        ("B", r"\text{(B)}"),
        ("204", "204_5"),
        ("204_{5}", "204_5"),
    ],
)
def test_equal_answers_are_accepted(answer, truth):
    assert accepts(answer, truth)


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        (r"5\text{ or }6\text{ cm}", "5"),
        (r"5\text{ or six}", "5"),
        (r"5\text{ million}", "5"),
        ("5, 6", "5"),
        ("5, 6", "6"),
        (r"\pm 5", "5"),
        ("not 5", "5"),
        ("1, 234", "1234"),
        ("4t", "4"),
        ("2ab", "2"),
        ("2(3)", "5"),
        ("2 3", "5"),
        ("1 1/2", "1"),
        ("0.333333", r"\frac13"),
        ("3.141593", r"\pi"),
        ("0.0000001", "10^{-8}"),
        ("2^{-100}", "2^{-101}"),
        (r"\frac{1}{2004!}", r"\frac{1}{2006!}"),
        ("0.25", r"25\%"),
        ("(2,1)", "(1,2)"),
        ("(2,1)", "1,2"),
        ("[1,2)", "(1,2)"),
        ("204_6", "204_5"),
        ("4:30", "2:15"),
        ("3:1", "3"),
        (r"4:30\text{ a.m.}", r"4:30\text{ p.m.}"),
        ("y=5", "x=5"),
        ("1/0", "2/0"),
    ],
)
def test_near_misses_are_rejected(answer, truth):
    assert not accepts(answer, truth)


@pytest.mark.parametrize(
    ("verifiers", "truths"),
    [
        (
            MATHEMATICAL,
            [None, " $ ", True, float("nan"), float("inf"), [1], [], ["1", ""], {"target": "1"}, "1" * 1001],
        ),
        ([gsm8k], ["eighteen", "So #### eighteen", "So ####", "#### 18\nor 19"]),
        ([search], [None, "Paris", ["Paris"], {}, {"target": []}, {"target": [""]}, {"target": 3}]),
    ],
)
def test_an_unusable_truth_is_refused(verifiers, truths):
    for verifier in verifiers:
        for truth in truths:
            with pytest.raises(ValueError, match="The ground truth must be"):
                verifier.check_ground_truth(truth)


PIECES = ["\\boxed", "{", "}", "\\", "$", "#### ", "Answer:", "<answer>", "</answer>", "\n", " ", "1", ",", ".", "-"]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=20).map("".join)
balanced = st.recursive(
    st.sampled_from(["x", "1", " ", r"\{", r"\}", r"\\", r"\frac"]),
    lambda inner: st.lists(inner, max_size=4).map(lambda parts: "{" + "".join(parts) + "}"),
)


@given(noise, balanced, st.text("{} a$"))
def test_the_last_box_is_found_whatever_surrounds_it(before, content, after):
    assert last_boxed(f"{before}\\boxed{{{content}}}{after}") == content


@given(noise, st.integers(-(10**30), 10**30), st.sampled_from(["{}", "{:,}", "{}.", "{:,}.00"]))
def test_the_last_marked_integer_counts_in_any_spelling(before, number, style):
    for verifier, form in [(gsm8k, "#### {}"), (dapo, "Answer: {}\n"), (numina, "\\boxed{{{}}}")]:
        response = before + form.format(style.format(number))
        assert verifier.compute_score(response, number) == {"score": 1, "acc": True, "pred": str(number)}
        assert not verifier.compute_score(response, number + 1)["acc"]


@given(noise, st.text().filter(lambda text: "answer>" not in text))
def test_the_last_answer_tag_is_found(before, content):
    assert search.extract_answer(f"{before}<answer>{content}</answer> done") == content


@given(st.fractions(), st.integers(1, 1000))
def test_equal_ratios_share_one_exact_spelling(value, factor):
    text = canonical(f"\\frac{{{value.numerator * factor}}}{{{value.denominator * factor}}}")
    assert text == canonical(str(value)) and as_number(text) == Fraction(value)


@given(noise)
def test_noise_is_scored(response):
    for verifier in MATHEMATICAL:
        assert verifier.compute_score(response, "987654")["acc"] is False


@pytest.mark.parametrize(
    "piece", ["9", " ", "{", "$", ",000", "\\boxed{", "\\text{a", "answer ", "<answer>", "</answer>", "\0", "\ud800"]
)
def test_long_repeats_are_wrong_answers(piece):
    text = piece * 200_000  # A quadratic scan of this would not finish.
    for response in [text, f"\\boxed{{{text}}}", f"#### {text}", f"Answer: {text}x", f"<answer>{text}</answer>"]:
        assert not any(verifier.compute_score(response, "7")["acc"] for verifier in MATHEMATICAL)
        assert not search.compute_score(response, {"target": "7"})["acc"]


@pytest.mark.parametrize("answer", ["9^{9^{9^9}}", "(10^{9})!", "(" * 450 + "1" + ")" * 450, "\ud800\0", "9" * 1000])
def test_a_costly_answer_is_wrong_and_the_next_is_scored(answer, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.setattr(symbolic_process, "CPU_SECONDS", 0.2)
        assert not accepts(answer, r"\sqrt{2}")
    assert accepts(r"\sqrt{8}", r"2\sqrt2")
    assert capfd.readouterr() == ("", "")


def test_threads_get_their_own_verdicts_and_signals_are_left_alone():
    handler = signal.getsignal(signal.SIGALRM)
    with ThreadPoolExecutor(4) as threads:
        verdicts = list(threads.map(lambda n: accepts(f"{n}+x", f"x+{n - 1 + n % 2}"), range(20)))
    assert verdicts == [bool(n % 2) for n in range(20)]
    assert signal.getsignal(signal.SIGALRM) == handler


def test_a_child_killed_while_idle_is_replaced():
    assert accepts("1+x", "x+1")
    os.kill(symbolic_process._child.pid, signal.SIGKILL)
    symbolic_process._child.wait()
    assert accepts("1+x", "x+1")


def test_a_broken_math_verify_is_an_error_not_a_wrong_answer(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    symbolic_process.stop()
    with pytest.raises(RuntimeError, match="math-verify ended with status 1"):
        accepts("1+x", "x+1")


def test_the_child_ends_with_a_parent_that_does_not_clean_up():
    code = """
import os
from reward.verifiers import symbolic_process
symbolic_process.equal("1+1", "2")
os._exit(0)
"""
    # The child shares stderr, so this returns only once the child has closed it.
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, timeout=120, check=True)


def test_the_check_script_shows_a_cross_match_and_a_near_miss_that_is_right(tmp_path):
    prompt = [{"role": "user", "content": "?"}]
    rows = [{"data_source": "x", "prompt": prompt, "reward_model": {"ground_truth": t}} for t in ["1^2", "1"]]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with pytest.raises(SystemExit, match="Set --source"):
        check_verifiers.check(tmp_path / "rows.parquet")
    own, cross, equivalent, near = check_verifiers.check(tmp_path / "rows.parquet", source="math").values()
    assert len(own.accepted) == len(cross.accepted) == 2
    assert equivalent.accepted and not equivalent.rejected
    assert near.rejected and [case.answer for case in near.accepted] == ["1^3"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [("gsm8k", 1319), ("math", 5000)])
def test_real_references_match_themselves_and_their_equivalents_and_rarely_anything_else(name, rows):
    path = ROOT.parent / "shared/data" / name / "test.parquet"
    if not path.exists():
        pytest.skip(f"needs the reference answers in {path}")
    own, cross, equivalent, near = check_verifiers.check(path).values()
    assert len(own.accepted) == rows
    assert len(cross.accepted) <= 0.002 * rows
    assert len(equivalent.rejected) <= 0.01 * len(equivalent.accepted)
    assert len(near.accepted) <= 0.001 * len(near.rejected)
