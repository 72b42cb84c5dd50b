"""What a question asks of its answer beyond a value: an order, a form, and that it is not simply repeated."""

import re
from collections import Counter
from decimal import Decimal
from functools import cached_property

from reward.verifiers.plain_numbers import SCALES, without_thousands_marks
from reward.verifiers.spelling import split, tidy

_SENTENCE_END = re.compile(r"(?<=[.?])\$?\s+(?=[A-Z(])")
_EXTREME = r"(?:least|smallest|lowest|shortest|youngest|earliest|greatest|largest|biggest|highest|longest|oldest|most)"
_RANK = rf"(?:{_EXTREME}|smaller|larger|bigger|greater|lesser|lower|higher)"
_ASKS = r"\b(?:find|what|determine|compute|give|enter|list|write|express)\b"
# Within a sentence, the first of these that matches decides whether a list has an order.
_ORDER_CUES = [
    (r"\b(?:any|either|some) order|order (?:does not|doesn't) matter|not necessarily in", False),
    (r"(?:creasing|scending|alphabetical|numerical|chronological) order", True),
    (rf"{_EXTREME}(?: \w+)? to (?:the )?{_EXTREME}", True),
    (rf"\b(?:start|begin)\w* (?:with|from|at) (?:the )?{_RANK}\b", True),
    (rf"\b{_RANK}(?: (?:one|number|value|root|solution|integer))? (?:first|last)\b(?! [a-z])", True),
    (r"\b(?:in order of|by) (?:size|magnitude|(?:in|de)creasing)|\b(?:sort|rank) (?:them|these)\b", True),
    (r"\b(?:find|enter|determine|list|give|compute|what are) all\b|\bthe (?:\w+ ){0,2}(?:roots|solutions)\b", False),
    (r"\bpossible values\b", False),
    (rf"{_ASKS}(?: \w+){{0,2}} the (?:next|first|last|missing) (?:\S+ )?(?:terms|numbers|digits|entries)\b", True),
    (rf"{_ASKS}.*(?<!tags, )(?<!tags )respectively", True),  # R1's template has the word.
    (rf"{_ASKS}.*\bin (?:that |this |the same |the following )?order\b(?! to| for| that)", True),
    (r"ordered (?:pair|triple|quadruple)\b|how many of each", True),
    (r"\b(?:values of|find|determine|compute)(?: both| the \w+)? (?:\$[^$]++\$,? ){1,9}and \$", True),
]
_FORM_CUES = {
    "factored": r"(?:^|[.:,?] |\n|completely |fully |and )factor(?:i[sz]e)?\b(?! of)",
    "expanded": r"\bexpand\b",
    "rationalized": r"\brationali[sz]e\b",
}
_NOTATION = re.compile(r"(?i)fraction|decimal|simplif|simplest|reduce|lowest terms|notation|mixed number|convert")
_SCALE = re.compile(rf"\b(?:how many|in|number of) ({'|'.join(SCALES)})", re.IGNORECASE)
_FORMULA = re.compile(
    r"(?<!\\)\$\$?([^$]{1,500}+)\$|\\[\[(](.{1,500}?)\\[\])]|([\d(][\d(). +*/^!-]{1,500}+)", re.DOTALL
)
_OPERAND = re.compile(r"\\(?:frac|sqrt|cdot|times|div|text|overline)|(\d*\.?\d+)|(\\[A-Za-z]+|[A-Za-z])")
_END = 4000  # Characters. What is asked comes last, and a long context must not slow every comparison.


class Question:
    """Without its text, lists have no order and nothing counts as copied."""

    def __init__(self, text: str = "") -> None:
        self._text = text[-_END:]

    @cached_property
    def asks_for_order(self) -> bool:
        """The last sentence with a cue decides."""
        for sentence in reversed(_SENTENCE_END.split(self._text)):
            for cue, ordered in _ORDER_CUES:
                if re.search(cue, sentence, re.IGNORECASE | re.DOTALL):
                    return ordered
        return False

    @cached_property
    def forms(self) -> list[str]:
        return [form for form, cue in _FORM_CUES.items() if re.search(cue, self._text, re.IGNORECASE)]

    @property
    def is_about_notation(self) -> bool:
        return bool(_NOTATION.search(self._text))

    def without_its_scale(self, answer: str) -> str:
        """`7 dozen` is 7 where the question is how many dozens."""
        scale = _SCALE.search(self._text)
        if not scale:
            return answer
        return re.sub(rf"\b{scale[1]}s?\b", "", answer, flags=re.IGNORECASE)

    def formulas_within(self, text: str) -> list[str]:
        """The question's formulas, and sides of its equations, whose operands are all in the text."""
        available = operands(text)
        candidates = list(self._formulas)
        for formula in self._formulas:
            candidates += split(formula, "=")
        within = []
        for candidate in dict.fromkeys(candidates):
            needed = operands(candidate)
            if needed and needed <= available:
                within.append(candidate)
        return within

    def names(self, text: str) -> bool:
        """Whether it is a formula of its own there, as in "Find $m+2n$"."""
        return any(operands(formula) == operands(text) for formula in self._formulas if "=" not in formula)

    def has_numbers_of(self, text: str) -> bool:
        return operands(text) <= operands(self._text)

    @cached_property
    def _formulas(self) -> list[str]:
        written = ["".join(alternatives) for alternatives in _FORMULA.findall(self._text)]  # Only one is not empty.
        return [tidy(formula).rstrip("=?") for formula in written]


def operands(text: str) -> Counter[Decimal | str]:
    """A formula's numbers, variables and functions, which stay the same when it is reordered or spelled another way."""
    counts: Counter[Decimal | str] = Counter()
    for number, name in _OPERAND.findall(without_thousands_marks(text)):
        if number:
            counts[Decimal(number)] += 1
        elif name:
            counts[name] += 1
    return counts
