"""A further dimension is a change to `ParallelDims` alone."""

import numpy as np
import pytest
import torch

from configs.roles import roles_of
from configs.schema import Layout
from tests.support import plain, ranks
from tests.support.models import load_plain
from tests.support.objectives import policy_sum
from tests.support.sessions import config_with
from workers.checks.startup import StartupChecks
from workers.parallel.dims import ParallelDims
from workers.roles.roster import allowed_fast_paths, start_role
from workers.tokens.batch import TokenBatch

PROMPTS, RESPONSES = [[2, 7, 8], [2, 9]], [[9, 10, 11], [12, 13]]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, [[1, 1, 1], [1, 1]], [0, 1])
ADVANTAGES = np.linspace(-1, 2, 5)


def with_two_context_ranks(layout, devices):
    """They hold the same micro-batches, and FSDP shards over them too. How attention would split tokens is left out."""

    class WithContext(ParallelDims):  # Local, so that it is sent to the devices whole.
        @property
        def devices_per_pass(self):
            return 2 * super().devices_per_pass

        def data_rank_of(self, rank):
            return rank // (2 * self.tensor) % self.data

    return WithContext(layout, devices)


@pytest.mark.parametrize(
    ("dims", "work", "reporters"),
    [
        (ParallelDims(Layout(), 3), "abc", [0, 1, 2]),
        (ParallelDims(Layout(tensor=2, pipeline=2), 8), "aabbaabb", [4, 6]),
        (ParallelDims(Layout(pipeline=3, fsdp_size=1), 6), "ababab", [4, 5]),
        (with_two_context_ranks(Layout(pipeline=2), 8), "aabbaabb", [4, 6]),
        (with_two_context_ranks(Layout(tensor=2), 8), "aaaabbbb", [0, 4]),
    ],
    ids=str,
)
def test_which_work_a_rank_holds_and_whose_reports_make_a_whole(dims, work, reporters):
    assert "".join(dims.work_by_rank("abc"[: dims.data])) == work
    assert dims.whole_of(range(dims.devices)) == reporters


def test_an_update_with_a_further_dimension_equals_the_plain_models(cpu_pool, tiny_model):
    pool = cpu_pool(2)
    spec = roles_of(config_with({"model.path": tiny_model(), "actor.optim.clip_grad": 1e9}))[0]
    fast_paths = allowed_fast_paths(spec, pool, StartupChecks(), 64)
    actor = start_role(spec, pool, with_two_context_ranks(Layout(), 2), fast_paths, pad_id=0)
    batch, objective = policy_sum(BATCH, spec.update, ADVANTAGES)
    result = actor.update(batch, np.arange(2), objective, 0.0)

    model, padded = load_plain(tiny_model()), plain.Padded.of(PROMPTS, RESPONSES)
    (-plain.log_probs_and_entropy(model, padded)[0][padded.mask > 0] * torch.tensor(ADVANTAGES)).sum().backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    assert len(result.tokens_per_rank) == 1
    plain.assert_tensors_agree(actor.shards.call(ranks.gradients)[0], expected)
    assert result.metrics["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), 1e-4)
