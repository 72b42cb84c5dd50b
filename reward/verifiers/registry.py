"""Which built-in verifier scores a `data_source`. Modules are named, not imported."""

import itertools

_NUMINA = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
_SEARCH = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")
_SOURCES = {
    "gsm8k": ["openai/gsm8k"],
    "boxed": ["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"],
    "dapo": ["math_dapo", "math", "math_dapo_reasoning", "aime*"],
    "geometry": ["hiyouga/geometry3k"],
    "numina": [f"numina_{name}" for name in _NUMINA],
    "search": [f"searchR1_{name}" for name in _SEARCH],
    "code": ["codecontests", "apps", "codeforces", "taco"],
}


def verifier_for(data_source: str) -> str | None:
    """The dotted name of a module with `compute_score` and `check_ground_truth`."""
    if data_source.startswith("aime"):
        data_source = "aime*"
    for module, sources in _SOURCES.items():
        if data_source in sources:
            return f"reward.verifiers.{module}"
    return None


def verifier_named(name: str) -> str | None:
    """By its own name, or by that of a data source."""
    return f"reward.verifiers.{name}" if name in _SOURCES else verifier_for(name)


def known_verifiers() -> str:
    return ", ".join(_SOURCES)


def known_sources() -> str:
    return ", ".join(itertools.chain.from_iterable(_SOURCES.values()))
