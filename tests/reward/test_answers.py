"""Answers as models and public sets write them."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.verifiers import boxed, dapo, gsm8k, numina, symbolic_process

MATH = Path(__file__).parents[3] / "shared/data/math/test.parquet"


@pytest.fixture(scope="module", autouse=True)
def no_child_left():
    yield
    symbolic_process.stop()


def accepts(answer, truth, *question):
    return boxed.compute_score(f"So $\\boxed{{{answer}}}$.", truth, *question)["acc"]


# A truth, answers that are right, and answers that are wrong.
SPELLINGS = [
    # Lists, sets and tuples.
    ("1,1,2", ["2, 1, 1"], ["1,2,2", "1,2", "1,1,1,2"]),
    (r"75^\circ, 75^\circ", ["75, 75"], ["75"]),
    (r"45^\circ,135^\circ", ["135, 45"], ["45135"]),
    ("$69$,$840$", [r"840 \text{ and } 69"], ["69840"]),
    ("100, 200", ["100,200"], ["100200"]),
    (r"6, 8\text{, and }10", ["6,8,10", r"\{6, 8, 10\}"], ["6,8"]),
    (r"\{1\pm\sqrt{5},-2\}", [r"-2, 1+\sqrt5, 1-\sqrt5"], [r"-2, 1+\sqrt5"]),
    (r"\frac{3+\sqrt{21}}{2},\frac{3-\sqrt{21}}{2}", [r"x = \frac{3 \pm \sqrt{21}}{2}"], []),
    ("n = 2, 5, 13", ["13, 5, 2", r"n \in \{2,5,13\}", "n=2, n=5, n=13"], ["2, 5"]),
    ("x=1, y=2", ["y=2, x=1"], ["x=2, y=1"]),
    (r"\{1,2\},\{3,4\}", [r"\{4,3\},\{1,2\}"], [r"\{1,3\},\{2,4\}"]),
    ("(2,251,252)", ["(a,b,c) = (2, 251, 252)"], ["2251252", "(2,252,251)"]),
    ("(2,3)", ["x=2, y=3"], ["y=2, x=3", "x=2, x=3"]),
    ("(1,2),(3,4)", ["(3, 4), (1, 2)"], ["(2,1),(3,4)"]),
    (r"\begin{pmatrix} 1/2 \\ 1 \end{pmatrix}", ["(0.5, 1)"], ["(1, 0.5)"]),
    (r"\begin{pmatrix} 1/2 & 1 \\ 2 & 3 \end{pmatrix}", [r"\begin{bmatrix} .5 & 1 \\ 2 & 3 \end{bmatrix}"], []),
    (r"\begin{pmatrix} 1/3 & 1 \end{pmatrix}", [], [r"\begin{pmatrix} .3333333 & 1 \end{pmatrix}"]),
    (r"\frac12", [r"\frac12 \text{ or } 0.5"], [r"\frac12 \text{ or } 0.6"]),
    # Names.
    ("ABC", [r"\text{ABC}"], ["BAC"]),
    (r"\angle ABC", ["ABC"], [r"\angle BAC"]),
    (r"\text{east}", ["East"], ["seat"]),
    (r"\text{odd}", ["odd"], ["dod"]),
    (r"\text{June 20}", [r"\text{June } 20"], ["20", r"\text{July 20}"]),
    (r"\text{A,C,F}", ["F, A, C"], ["A, C"]),
    (r"\text{(E)},", ["E", r"\textbf{(E)}\ 12", r"(\text{E})"], ["D", "12"]),
    ("12", [r"\textbf{(E) } 12"], [r"\textbf{(E) } 13"]),
    ("3R^2", ["R^2 \\cdot 3"], ["3r^2"]),
    ("xy", ["yx"], []),
    # Units.
    (r"8\%\text{ increase}", [r"8\% \text{ more}", "8 percent increase"], [r"8\%\text{ decrease}", r"8\%"]),
    (r"5\text{ km}", ["5", "5 kilometers", r"5\,\mathrm{km}", r"\text{5 km}"], [r"5\text{ cm}", "5 miles"]),
    (r"15\mbox{ cm}^2", [r"15\text{ square centimeters}", r"15\text{ square units}"], [r"15\text{ cm}", "15 cm^3"]),
    (r"3200 \mathrm{~cm}^{3}", ["3200"], [r"3200\text{ m}^3"]),
    (r"45\text{ mph}", [r"45\text{ miles per hour}"], [r"45\text{ km/h}"]),
    (r"80\text{ cents}", ["80"], [r"\$80"]),
    (r"25^{\circ} \mathrm{C}", ["25", "25°C"], [r"25^\circ F", r"25\%"]),
    (r"18\text{ ways.}", [r"18\text{ arrangements}"], [r"18\text{ thirds}"]),
    (r"\text{4:30 p.m.}", [r"4\!:\!30 \text{ PM}", "4:30"], ["4:30 a.m."]),
    (r"\text{A5}_{11}", ["A5", "A5_{11}"], ["5A_{11}", "A5_{12}"]),
    # Work that is left undone.
    ("30883", ["30,883", "347*89 = 30883"], ["347*89", r"89 \times 347", "30880+3", "347(89)", "347*88 = 30883"]),
    ("12", [], [r"\sqrt{144}", r"\gcd(24,36)", r"\log_2 4096", r"\lfloor 12.5 \rfloor", "|-12|", r"2\binom{4}{2}"]),
    ("1024", ["2^{10}"], ["2^{5+5}", r"\frac{2^{12}}{4}"]),
    (r"25\pi", [r"\pi \cdot 25", "25π"], [r"5 \cdot 5 \pi"]),
    (r"\frac{\sqrt2}{2}", [r"\frac{1}{\sqrt2}"], [r"\sin\frac{\pi}{4}"]),
    ("(3,4)", [], ["(1+2,4)"]),
    (r"2021 \cdot 505 \cdot 337", ["343943885", r"337 \times 505 \times 2021"], []),
    (r"\frac{n(n-1)}{2}", [r"\binom{n}{2}", r"\frac{n^2-n}{2}"], [r"\frac{n(n+1)}{2}"]),
    # Equations and inequalities.
    ("6", ["x=6", "a+b=6", "f(2)=6", "x_1 = 2+4 = 6"], ["5=6", "x=5=6", "x^2=6", "2x=6", r"\pi=6", "x<6"]),
    ("x^2=-2", ["x^2+2=0"], ["x^2=-1"]),
    ("x^2<-2", [], ["x^2<-1"]),
    ("x=2", ["2", "2=x"], ["2x=4"]),
    ("x + y + z = 0", ["z=-x-y"], ["0"]),
    (r"\frac{dx}{dt}=kx-a", [r"\frac{dx}{dt}+a=kx"], ["0=kx-a"]),
    ("y'+ry=0", [r"y^{\prime}=-ry"], ["y+ry=0"]),
    ("[2,1)", [], ["[3,1)"]),
    (r"x \in [-2,7]", ["[-2,7]", r"-2 \le x \le 7"], [r"-2 < x \le 7"]),
    (r"120 < n \leq 130", [r"130 \ge n > 120", "(120,130]"], ["120<n<130"]),
    (r"$x \le -2$ or $x \ge 3$", [r"(-\infty,-2] \cup [3,\infty)", r"x\ge3 \text{ or } x\le-2"], [r"x \ge 3"]),
    # Numbers and formulas.
    (r"\frac \pi4", [r"\frac{\pi}{4}", r"\pi/4"], [r"\frac{\pi}{3}"]),
    (r"\frac{\sqrt{3}}2", [r"\frac{\sqrt3}{2}", "√3/2"], []),
    (r"\frac13", [r"0.\overline{3}", r"0.\dot{3}"], [r"0.\overline{34}", r"0.0\overline{3}"]),
    (r"-\frac76", [r"-1.1\overline{6}", r"-1\frac16"], []),
    ("4.5e33", [r"4.5 \times 10^{33}"], [r"4.5 \times 10^{32}"]),
    ("1.3e-27", [r"13 \cdot 10^{-28}"], ["1.3e-28", "0"]),
    ("-1./3", [r"-\frac13"], []),
    ("5000000", [r"5\text{ million}"], ["5"]),
    (r"111, \! 111, \! 111", ["111111111"], ["111"]),
    (r"\frac{1-i}{2}", [r"\frac{1}{1+i}"], [r"\frac{1+i}{2}"]),
    (r"\frac{1}{3} E_{1}+\frac{2}{3} E_{2}", [r"\frac{E_1+2E_2}{3}"], [r"\frac{2E_1+E_2}{3}"]),
    (r"I(0) e^{-t/\tau}", [r"e^{-\frac{t}{\tau}} I(0)"], [r"I(0) e^{t/\tau}", "0"]),
    (r"$m_{\max }=n^{2}-n-1$", ["n(n-1)-1"], []),
    # Truths with several right forms.
    (["0.01\n", "0.02\n"], ["0.01", "0.02"], ["0.03", "0.01, 0.02"]),
    (np.array(["$2n$"]), ["2 n"], ["n"]),
    ("['9.6\\n']", ["9.6"], ["9.7"]),
    (r"\frac{2015 \cdot 2013}{4} \text{ OR } \frac{4056195}{4}", ["1014048.75"], ["1014048"]),
]


@pytest.mark.parametrize(("truth", "right", "wrong"), SPELLINGS)
def test_a_truth_accepts_its_equivalents_and_no_near_miss(truth, right, wrong):
    boxed.check_ground_truth(truth)
    assert [answer for answer in right + wrong if accepts(answer, truth)] == right


@pytest.mark.parametrize(
    ("question", "ordered"),
    [
        ("What are the three integers in decreasing order? Put the answer in a box.", True),
        ("Find all values of $x$ and list them from greatest to least.", True),
        ("What are the values of $a, h$ and $k$ ?", True),
        ("Write your work and answer in <think> and <answer> tags, respectively. Solve $f(x)=0$.", False),
        ("$D$ and $E$ lie on $AB$ and $AC$, respectively. Compute $DE$.", False),
        ("Give the ages of Ann, Bo and Cy, respectively.", True),
        ("Find $a$, $b$ and $c$. Give them in any order.", False),
        ("The digits are in increasing order. Find all such numbers.", False),
        ("Its distances are 1, 2 and 3, respectively. Enter the possible values of $r$.", False),
        ("Write them starting with the largest.", True),
        ("Sort the numbers, biggest first.", True),
        ("Find all roots, with the smaller one last.", True),
        ("Find the next three terms of the sequence.", True),
        ("What are the first 3 terms?", True),
        ("The sum of the first three terms is 17. Find all possible ratios.", False),
        ("Which sequences have the largest first term?", False),
        ("What must $x$ be in order to make it true?", False),
    ],
)
def test_a_list_has_an_order_where_the_question_gives_it_one(question, ordered):
    assert accepts("9,5,3", "9, 5, 3", question)
    assert accepts("3, 5, 9", "9, 5, 3", question) != ordered
    assert accepts("(9, 5, 3)", "9, 5, 3", question) == ordered


def test_the_rows_of_math_that_ask_for_an_order():
    if not MATH.exists():
        pytest.skip(f"needs {MATH}")
    rows = pq.read_table(MATH).to_pylist()
    for number, ordered in [(8, True), (27, True), (569, True), (895, True), (2406, False), (4941, False)]:
        truth = rows[number]["reward_model"]["ground_truth"]
        backwards = ", ".join(reversed(truth.split(",")))
        assert accepts(backwards, truth, rows[number]["prompt"][0]["content"]) != ordered


@pytest.mark.parametrize(
    ("question", "truth", "right", "wrong"),
    [
        ("What is 2^10?", "1024", ["1,024"], ["2^{10}"]),
        ("Compute $5!$.", "120", ["5! = 120"], ["5!"]),
        ("What is 144 divided by 12?", "12", ["12.0"], [r"\frac{144}{12}"]),
        (r"Express $0.\overline{3}$ as a fraction.", r"\frac13", ["1/3"], [r"0.\overline{3}"]),
        (r"Simplify $\frac{48}{72}$.", r"\frac23", ["2/3"], ["48/72"]),
        (r"A coin shows heads with probability $\frac12$. And tails?", "0.5", [r"\frac12"], []),
        (r"Simplify $\sqrt{15}\cdot\sqrt{35}$.", r"5\sqrt{21}", [r"\sqrt{21} \cdot 5"], [r"\sqrt{35}\sqrt{15}"]),
        (
            r"Rationalize the denominator: $\frac1{2\sqrt7}$.",
            r"\frac{\sqrt7}{14}",
            [r"\frac1{14}\sqrt7"],
            [r"\frac1{\sqrt{28}}"],
        ),
        ("Factor $36-4x^2$ completely.", "4(3-x)(3+x)", ["-4(x-3)(x+3)"], ["-4x^2+36", "4(9-x^2)", "(6-2x)(6+2x)"]),
        ("Expand $6(x+2)(x+3)$.", "6x^2+30x+36", ["36+30x+6x^2"], ["6(x+3)(x+2)", "6(x^2+5x+6)"]),
        ("Solve $x^2<4$.", "(-2,2)", ["-2<x<2"], ["x^2<4"]),
        ("Find $m+2n$.", "7", ["m+2n=7"], ["2m+n^2=7"]),
        ("If $x^2-2x-3=0$, what is $(x+1)(x-3)$?", "0", ["(x+1)(x-3)=0"], ["x^2-2x-3=0"]),
        (r"Simplify $\sin\theta \cot\theta$.", r"\cos\theta", [r"\cos(\theta)"], [r"\cot\theta \sin\theta"]),
        ("Simplify.", "1", [], [r"\sin^2 x+\cos^2 x"]),
        ("How many dozens of eggs are left?", "7", ["7 dozen"], ["84"]),
    ],
)
def test_the_question_is_no_answer_to_itself(question, truth, right, wrong):
    assert [answer for answer in right + wrong if accepts(answer, truth, question)] == right


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("18", ["$18", r"\$18.00", "**18**", r"$\boxed{18}$", "18 eggs", "18 cm^2", "18%", "18. So it is 18."], []),
        ("18", ["18\n\n#### Explanation"], ["18 or 19", "18-19", "18, 19", "18 or so", "18 + 18", "18 and a half"]),
        ("1", [], ["1/2", "1 1/2", "1:30", "1e3", "1½", "1 hour 30 minutes"]),
        ("5", [], ["5 million", "5k", "5^2", "5 thirds", r"5\pi", "-$5"]),
        ("0.5", ["1/2", r"\frac{1}{2}"], []),
        ("5000000", ["5 million", "$5{,}000{,}000"], []),
    ],
)
def test_gsm8k_reads_the_whole_line(truth, right, wrong):
    assert [line for line in right + wrong if gsm8k.compute_score(f"So.\n#### {line}", truth)["acc"]] == right


@pytest.mark.parametrize(
    ("response", "is_right"),
    [
        (r"\boxed{73}" + " That is the number of ways." * 4, True),
        (r"\boxed{73}" + " That is the number of ways." * 40, True),
        ("Final Answer:\nThe number of ways is as follows.\n\\[\n\\boxed{73}\n\\]", True),
        ("Final Answer:\nFor 5 rows, we get\n$\\boxed{73}$", True),
        ("\\boxed{73}\nFinal Answer: as shown in the box", True),
        ("\\boxed{73}\nLet me double-check this answer: it holds.", True),
        ("\\boxed{73}\nVerifying the answer: 2 * 36 + 1 is odd.", True),
        ("Answer: 73\nLet me check my answer: it holds.", True),
        ("\\boxed{73}\nI hope this answer: is clear", True),
        ("\\boxed{72}\nLet me check this answer: no, it is \\boxed{73}", True),
        ("**Answer**: 73 triangles", True),
        ("Answer: The value of $x$ is 73.", True),
        ("Answer:\n$$\n73\n$$", True),
        ("Answer: 73\nNo, it is \\boxed{74}", False),
        ("Answer: not $73$", False),
        ("Answer: it is not 73", False),
        ("Answer: $73$ million", False),
        ("Answer: at least $73$", False),
        ("Answer: it is 72 or it is 73", False),
    ],
)
def test_the_last_stated_answer_counts(response, is_right):
    assert dapo.compute_score(response, "73")["score"] == (1 if is_right else -1)
    assert numina.compute_score(response, "73")["acc"] == is_right


@pytest.mark.parametrize("verifier", [boxed, dapo, numina])
@pytest.mark.parametrize(
    ("response", "truth", "is_right"),
    [
        (r"\boxed{72} or \boxed{73}", "73", False),
        (r"Answer: $\boxed{72}$, or maybe $x = \boxed{73}$", "73", False),
        (r"\boxed{72} \quad\text{or}\quad \boxed{73}", "73", False),
        (r"\boxed{72} ways. Or it could be \boxed{73}", "73", False),
        (r"\boxed{71}, \boxed{72} and \boxed{73}", "73", False),
        (r"\boxed{72}. Wait, that is wrong: \boxed{73}", "73", True),
        (r"\boxed{72}, or rather \boxed{73}", "73", True),
        (r"\boxed{72} or \boxed{73}? A check gives \boxed{73}", "73", True),
        (r"\boxed{\frac12} or \boxed{0.5}", "0.5", True),
        (r"$\boxed{72}$ and $\boxed{73}$", "72, 73", True),
    ],
)
def test_boxes_side_by_side_are_one_answer_and_a_correction_replaces_a_box(verifier, response, truth, is_right):
    assert verifier.compute_score(response, truth)["acc"] == is_right


@pytest.mark.parametrize(("verifier", "answer"), [(gsm8k, "#### 7\n"), (dapo, "Answer: 7\n"), (dapo, r"\boxed{7}")])
def test_an_answer_that_a_cut_off_response_has_left_behind_does_not_count(verifier, answer):
    response = answer + "But wait. " * 30
    assert verifier.compute_score(response, "7")["acc"]
    assert not verifier.compute_score(response, "7", cut_off=True)["acc"]
    assert verifier.compute_score(response[:100], "7", cut_off=True)["acc"]


PIECES = r"\frac \sqrt \text{ \pm \{ \} \$ $ { } ( ) [ ] , = _ ^ % : / . - 0 1 e x A cm or million \overline"
formulas = st.lists(st.sampled_from([*PIECES.split(), " "]), min_size=1, max_size=10).map("".join)


@given(formulas, formulas)
def test_any_answer_to_any_question_gets_a_score(answer, formula):
    assert not accepts(answer, "987654", f"Simplify ${formula}$.")
