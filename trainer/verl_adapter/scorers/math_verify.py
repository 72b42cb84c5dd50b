"""Any answer that math-verify finds in a response, at that library's defaults."""

import threading
from typing import Any

import math_verify  # type: ignore[import-untyped]
from math_verify.errors import TimeoutException  # type: ignore[import-untyped]

_SECONDS = 5


def compute_score(model_output: str, ground_truth: Any, timeout_score: float = 0) -> float:
    # Its time limit is a signal, which only the main thread gets.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    latex = math_verify.LatexExtractionConfig()
    expression = math_verify.ExprExtractionConfig()
    try:
        truth = math_verify.parse(f"\\boxed{{{ground_truth}}}", [latex], parsing_timeout=seconds, raise_on_error=True)
        answer = math_verify.parse(model_output, [expression, latex], parsing_timeout=seconds, raise_on_error=True)
        return float(math_verify.verify(truth, answer, timeout_seconds=seconds, raise_on_error=True))
    except TimeoutException:
        return timeout_score
    except Exception:  # sympy raises all kinds on nonsense.
        return 0.0
