"""Each part of `scripts/rehearse_gpu` fails when a fault of its kind is put into the trainer."""

import re
import subprocess
import sys
import textwrap

import pytest
import torch

from scripts.rehearsal import arithmetic, cuda_stand_ins
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.parts import PARTS
from workers.decoding import graphs, sampler
from workers.model import head


def test_arithmetic_finds_scores_that_are_rounded_to_bf16(monkeypatch):
    def rounding(query, key, value, softmax, bias):
        scores = (query @ key.mT).float() * softmax.scale + bias
        return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)

    assert not arithmetic.decoding_attention(None).is_fault
    monkeypatch.setattr(cuda_stand_ins, "attend_block_by_products", rounding)
    assert arithmetic.decoding_attention(None).is_fault
    assert arithmetic.replayed_steps(has_offsets=True).is_fault


@pytest.mark.slow
def test_arithmetic_finds_logits_that_are_scaled_in_bf16(monkeypatch):
    monkeypatch.setattr(head, "_transformed", lambda products, scale, cap: (products * scale).float())
    with compiled_by("eager"):
        assert next(arithmetic.fused_head(cap=None, keeps_sets=False)).is_fault


@pytest.mark.slow
def test_arithmetic_finds_a_nucleus_that_is_wrong_only_off_the_cpu(monkeypatch):
    floor = sampler._nucleus_floor

    def in_bf16(logits, top_p):
        return floor(logits if logits.is_cpu else logits.bfloat16(), top_p)

    monkeypatch.setattr(sampler, "_nucleus_floor", in_bf16)
    assert next(arithmetic.sampler()).is_fault


@pytest.mark.slow
def test_arithmetic_finds_a_replay_that_reads_old_inputs(monkeypatch):
    run = graphs.ReplayedStep.run

    def with_new_memory(self, forward, shape, tokens, indices, storage):
        self._indices = torch.empty_like(indices)
        return run(self, forward, shape, tokens, indices, storage)

    monkeypatch.setattr(graphs.ReplayedStep, "run", with_new_memory)
    assert arithmetic.replayed_steps(has_offsets=False).is_fault


FAULTS = {
    "graphs": (
        """
        from torch.nn.functional import pad
        from workers.model.attention import flex_tree
        flex_tree._padded_length = lambda length: length + -length % flex_tree.BLOCK
        flex_tree._padded = lambda tensor: pad(tensor, (0, 0, 0, -tensor.shape[2] % flex_tree.BLOCK))
        """,
        [r"flex_attention: \d+ graphs, limit 4"],
    ),
    "kernels": (
        """
        from workers.model.attention import flex_tree
        flex_tree.kernel_options = lambda *_: None
        """,
        [r"sm_86, heads of 256, .* backward 133 KiB, limit 99 KiB"],
    ),
    "interpreter": (
        """
        from workers.model.attention import flex_tree
        flex_tree._listed = lambda blocks, listed=flex_tree._listed: listed(blocks.triu(-1))  # Far blocks are lost.
        """,
        ["output: error", "key's gradient: error"],
    ),
    "ranks": (
        """
        from workers.training.shard import TrainedShard
        update = TrainedShard.update
        TrainedShard.update = lambda self, passes, *rest: update(self, [each for each in passes if len(each)], *rest)
        """,
        [r"collectives: rank 0 is at .*; rank 61 is at "],
    ),
    "layers": (
        """
        import torch
        compile = torch.compile
        torch.compile = lambda function, **options: compile(function, **options | {"dynamic": False})
        from scripts.rehearsal import layers
        layers.QUICK = [layers.Case("static", sizes=(100, 300))]
        """,
        [r"static: \d+ graphs, limit"],
    ),
    "offloading": (
        """
        from workers.training import parking
        parking.ParkedMoments.wait = lambda self: None
        """,
        [r"pinned, .*: \d+ of \d+ tensors differ"],
    ),
    "waits": (
        """
        from workers.decoding import sampler
        from workers.training.objective import Objective
        evaluate, keep_from = Objective.evaluate, sampler._keep_from

        def evaluate_and_read(*arguments):
            loss = evaluate(*arguments)
            loss.total.item()
            return loss

        Objective.evaluate = evaluate_and_read
        sampler._keep_from = lambda logits, floor: keep_from(logits, floor + floor.max().item())
        """,
        [r"actor's update: 1 synchronisation.* at workers/training/shard.py", r"decoding.*: 1 synchronisation"],
    ),
    "placement": (
        """
        import dataclasses, torch
        from workers.decoding import sampler
        from workers.training import shard
        pack = shard.pack

        def pack_with_targets_on_the_host(*arguments):
            packed = pack(*arguments)
            return dataclasses.replace(packed, targets=packed.targets.cpu())

        shard.pack = pack_with_targets_on_the_host
        sampler._keep_from = lambda logits, floor: logits @ torch.eye(logits.shape[1])
        """,
        [r"training: .*gather at workers/model/head.py", r"decoding: .*mm at workers/decoding/sampler.py"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_part_fails_with_its_fault(name):
    fault, expected = FAULTS[name]
    program = f"{textwrap.dedent(fault)}\nfrom scripts.rehearsal.parts import run_here\nexit(run_here({name!r}, True))"
    ran = subprocess.run([sys.executable, "-c", program], env=PARTS[name].environment(), capture_output=True, text=True)
    assert ran.returncode == 1
    for pattern in expected:
        assert re.search(f"(?m)^FAULT .*{pattern}", ran.stdout), ran.stdout + ran.stderr
