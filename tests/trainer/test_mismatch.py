import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.schema import CorrectionConfig
from tests.support import plain
from tests.support.sessions import config_with
from trainer.learning.mismatch import correct

RULES = [f"{scope}_k{order}" for scope in ("token", "seq_sum", "seq_mean", "seq_max") for order in "123"]
RULES.remove("seq_max_k1")
GAPS = st.lists(st.lists(st.integers(-40, 40).map(lambda each: each / 37), max_size=5), min_size=1, max_size=5).filter(
    any
)


def corrected(gaps, **settings):
    return correct(np.concatenate(gaps), np.array([len(own) for own in gaps]), CorrectionConfig(**settings))


@given(GAPS, st.sampled_from(["token", "sequence"]), st.booleans(), st.booleans())
def test_weights_equal_a_plain_loop(gaps, level, is_range, normalise):
    threshold = "0.6_1.7" if is_range else "1.4"
    ours = corrected(gaps, rollout_is=level, rollout_is_threshold=threshold, rollout_is_batch_normalize=normalise)
    theirs = plain.importance(gaps, level, None if is_range else 1.4, (0.6, 1.7), normalise)
    np.testing.assert_allclose(ours.weights, np.concatenate(theirs))
    assert ours.keep.all()


@given(GAPS, st.sampled_from(RULES), st.sampled_from(RULES))
def test_a_token_stays_if_every_rule_passes_it(gaps, first, second):
    limits = {rule: ((0.7, 1.2) if rule.endswith("k1") else (None, 0.15)) for rule in (first, second)}
    thresholds = ["0.7_1.2" if rule.endswith("k1") else "0.15" for rule in (first, second)]
    ours = corrected(gaps, rollout_rs=f"{first}, {second}", rollout_rs_threshold=",".join(thresholds))
    theirs = [np.concatenate([plain.passes(rule, *limits[rule], own) for own in gaps if own]) for rule in limits]
    assert ours.keep.tolist() == np.all(theirs, axis=0).tolist()


def test_the_metrics():
    gaps = [np.log([4, 1]), np.log([0.25]), np.log([1.5])]
    metrics = corrected(gaps, rollout_is="token", rollout_rs="token_k1", rollout_rs_threshold="2").metrics
    expected = {"is_mean": 4.75 / 4, "is_max": 2, "is_ratio_fraction_high": 0.25, "is_ratio_fraction_low": 0.25}
    expected |= {"is_eff_sample_size": 4.75**2 / 4 / 7.3125, "rs_masked_fraction": 0.5, "rs_seq_masked_fraction": 2 / 3}
    assert {name: metrics[f"rollout_corr/rollout_{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("written", "meant"), [("0.5_2.0", (0.5, 2)), ("0.5_2", (0.5, 2)), ("2", (None, 2))])
def test_a_range_needs_no_quotes(written, meant):
    """Hydra would read 0.5_2 as the number 0.52."""
    config = config_with({"algorithm.rollout_correction.rollout_is_threshold": written})
    assert config.algorithm.rollout_correction.weight_range == meant
