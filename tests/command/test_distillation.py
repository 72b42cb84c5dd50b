"""Distils through the real command, and recomputes each step from its dump with plain padded `transformers` code."""

import json
import shutil

import pytest
import torch
from transformers import GenerationConfig

from tests.support import plain
from tests.support.command import assert_same_bits, read_lines, read_metrics, run_warm, toy_settings, write_rows
from tests.support.models import EOS_IDS, SPECIAL, VOCABULARY, load_plain, tiny_tokenizer
from tests.support.replay import RATE, Replay

LOSS = "distillation.distillation_loss"
TEACHER = "distillation.teacher_models.teacher_model"
ALONE = {f"{LOSS}.use_task_rewards": False}
GRADIENT = {f"{LOSS}.use_policy_gradient": True}
TOP_K = {f"{LOSS}.loss_mode": "forward_kl_topk", f"{LOSS}.topk": 7}
WITH_REWARDS = {"algorithm.adv_estimator": "grpo", f"{LOSS}.distillation_loss_coef": 0.4}
SEVERAL_UPDATES = {"actor.ppo_mini_batch_size": 2, "actor.ppo_epochs": 2, f"{LOSS}.clip_ratio": 0.03}
TWO = {"trainer.n_gpus_per_node": 2}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def settings_for(folder, student, teacher):
    settings = toy_settings(folder, student) | {"distillation.enabled": True, f"{TEACHER}.model_path": teacher}
    return settings | {"actor.optim.lr": RATE, "trainer.total_training_steps": 1, "trainer.save_freq": 1}


def without_rewards(settings):
    """Its rows lose their ground truth too."""
    rows = read_lines(settings["data.train_files"])
    settings["data.train_files"].write_text("".join(json.dumps({"prompt": row["prompt"]}) + "\n" for row in rows))
    return {key: value for key, value in settings.items() if not key.startswith("reward.")} | ALONE


def padded(lines):
    return plain.Padded.of([line["prompt_ids"] for line in lines], [line["response_ids"] for line in lines])


def every_log_prob(model, batch, temperature=1.0):
    logits = model(input_ids=batch.ids, attention_mask=batch.attention, use_cache=False).logits[:, :-1]
    return (logits / temperature).log_softmax(-1)


def of_actions(every, batch, ends=()):
    actions = batch.ids[:, 1:]
    own = every.gather(2, actions[..., None])[..., 0]
    return torch.where(torch.isin(actions, torch.tensor(ends)), every[..., ends].logsumexp(-1), own) if ends else own


def token_losses(student, teacher, batch, settings, ends=()):
    mode = settings.get(f"{LOSS}.loss_mode", "k3")
    if mode == "forward_kl_topk":
        log_q, ids = teacher.topk(settings[f"{LOSS}.topk"])
        is_known = ids < student.shape[-1]
        log_p = student.gather(2, ids * is_known)
        floor = settings.get(f"{LOSS}.log_prob_min_clamp", -1e9)
        log_p, log_q = log_p.clamp(min=floor), log_q.clamp(min=floor)
        return (log_q.exp() * (log_q - log_p) * is_known).sum(-1).clamp(min=0)
    log_p, log_q = of_actions(student, batch, ends), of_actions(teacher, batch, ends)
    return {"k1": log_p - log_q, "k2": (log_p - log_q) ** 2 / 2, "k3": plain.k3(log_p, log_q)}[mode]


def assert_step_is_plain(folder, settings, teachers, ends=()):
    """`teachers` are by data source."""
    lines, metrics = read_lines(folder / "rollouts/1.jsonl"), read_metrics(folder / "run")[1]
    batch, temperature = padded(lines), settings.get("rollout.temperature", 1.0)
    student = load_plain(settings["model.path"])
    with torch.no_grad():
        by_source = {name: every_log_prob(load_plain(path), batch, temperature) for name, path in teachers.items()}
        teacher = torch.stack([by_source[line["data_source"]][row] for row, line in enumerate(lines)])
        before = every_log_prob(student, batch, temperature)
    old = of_actions(before, batch)
    groups = [line["uid"].rsplit("_", 2)[0] for line in lines]
    advantages = torch.tensor(plain.grpo([line["score"] or 0 for line in lines], groups))[:, None]
    size, clip = settings.get("actor.ppo_mini_batch_size", 99) * 3, settings.get(f"{LOSS}.clip_ratio", 0.2)
    parts = [slice(start, start + size) for start in range(0, len(lines), size)] * settings.get("actor.ppo_epochs", 1)
    replay, seen, distilled = Replay("actor", student, folder / "run", 1), [], []
    for rows in parts:
        own = batch.rows(rows)
        every = every_log_prob(student, own, temperature)
        losses = token_losses(every, teacher[rows], own, settings, ends)
        seen.append(losses.detach()[own.mask > 0])
        bound = settings.get(f"{LOSS}.loss_max_clamp", 1e9)
        losses = losses.clamp(-bound, bound)
        if settings.get(f"{LOSS}.use_policy_gradient"):
            losses = plain.policy_losses(of_actions(every, own), old[rows], -losses.detach(), clip, clip)
        loss = plain.aggregate(losses, own.mask)
        distilled.append(loss.item())
        if settings.get(f"{LOSS}.use_task_rewards", True):
            rewarded = plain.policy_losses(of_actions(every, own), old[rows], advantages[rows])
            loss = plain.aggregate(rewarded, own.mask) + settings[f"{LOSS}.distillation_loss_coef"] * loss
        replay.step(loss)
    replay.assert_matches(metrics, type(student))
    expected = {
        "loss": sum(distilled) / len(parts),
        "loss_min": torch.cat(seen).min().item(),
        "loss_max": torch.cat(seen).max().item(),
        "abs_loss": sum(each.abs().mean().item() for each in seen) / len(parts),
    }
    if len(parts) == 1:
        gaps = of_actions(before, batch, ends) - of_actions(teacher, batch, ends)
        expected["reverse_kl"] = plain.aggregate(gaps, batch.mask).item()
    if f"{LOSS}.topk" in settings and len(parts) == 1 and teacher.shape == before.shape:
        log_q, ids = teacher.topk(settings[f"{LOSS}.topk"])
        shared = (ids[..., None] == before.topk(ids.shape[-1]).indices[..., None, :]).any(-1)
        per_token = {"teacher_mass": log_q.exp().sum(-1), "student_mass": before.gather(2, ids).exp().sum(-1)}
        per_token["overlap_ratio"] = shared.float().mean(-1)
        expected |= {name: plain.aggregate(each, batch.mask).item() for name, each in per_token.items()}
    for name, value in expected.items():
        assert metrics[f"distillation/{name}"] == pytest.approx(value, rel=2e-3, abs=2e-5), name
        assert metrics[f"actor/distillation/{name}"] == metrics[f"distillation/{name}"]
    return metrics


RUNS = {
    "top k with rewards": {**TOP_K, **WITH_REWARDS, f"{LOSS}.log_prob_min_clamp": -4.5, "rollout.temperature": 0.8},
    "k1 as a gradient": {
        **ALONE,
        **GRADIENT,
        **SEVERAL_UPDATES,
        f"{LOSS}.loss_mode": "k1",
        f"{LOSS}.loss_max_clamp": 1,
    },
    "k3": {**ALONE, "actor.ppo_micro_batch_size_per_gpu": 2},
    "k3 in several updates": {**ALONE, "actor.ppo_mini_batch_size": 2},
    "k2 with rewards": {**WITH_REWARDS, f"{LOSS}.loss_mode": "k2", f"{LOSS}.loss_max_clamp": 0.5},
    "top k as a gradient with rewards": {**TOP_K, **WITH_REWARDS, **GRADIENT, **SEVERAL_UPDATES},
    "data parallel": {**TOP_K, **ALONE, **TWO, f"{TEACHER}.fsdp_config.param_offload": True},
    "tensor parallel": {**TOP_K, **ALONE, **TWO, "actor.tensor_model_parallel_size": 2},
    "pipeline": {**TOP_K, **ALONE, **TWO, "actor.pipeline_model_parallel_size": 2},
    "context parallel": {**TOP_K, **ALONE, **TWO, "actor.ulysses_sequence_parallel_size": 2},
    "tensor parallel teacher": {**TOP_K, **ALONE, **TWO, f"{TEACHER}.tensor_model_parallel_size": 2},
    "pipelined teacher": {**TOP_K, **ALONE, **TWO, f"{TEACHER}.pipeline_model_parallel_size": 2},
    "context parallel teacher": {**TOP_K, **ALONE, **TWO, f"{TEACHER}.ulysses_sequence_parallel_size": 2},
    "its own pool": {**TOP_K, **ALONE, "distillation.nnodes": 1, "distillation.n_gpus_per_node": 1},
    "padded batches": {**TOP_K, **ALONE, "model.use_remove_padding": False},
}
QUICK = ("top k with rewards", "k1 as a gradient")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in RUNS])
def test_a_step_equals_the_plain_computation(name, tiny_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), tiny_model("qwen3")) | RUNS[name]
    if f"{LOSS}.use_task_rewards" in settings:
        settings = without_rewards(settings)
    run_warm(tmp_path, settings)
    first = read_lines(tmp_path / "rollouts/1.jsonl")[0]
    assert (first["score"] is None) == (f"{LOSS}.use_task_rewards" in settings)
    metrics = assert_step_is_plain(tmp_path, settings, {first["data_source"]: tiny_model("qwen3")})
    assert metrics["training/no_gradient_token_ratio"] == 0
    assert ("timing_s/old_log_prob" in metrics) == (name in ("k1 as a gradient", "top k as a gradient with rewards"))
    if f"{LOSS}.clip_ratio" in settings:
        assert metrics["distillation/pg_clipfrac"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["qwen2", "qwen3_moe", "qwen3_5", "bloom"])
def test_a_teacher_may_have_more_ids_or_experts_or_another_path(teacher, tiny_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), tiny_model(teacher)) | TOP_K | ALONE
    if teacher == "qwen3_moe":
        settings |= TWO | {f"{TEACHER}.expert_model_parallel_size": 2}
    run_warm(tmp_path, settings)
    assert_step_is_plain(tmp_path, settings, {"toy": tiny_model(teacher)})


@pytest.mark.parametrize("loss", [slow(TOP_K), {**GRADIENT, f"{LOSS}.loss_mode": "k1"}, slow({})], ids=str)
def test_a_teacher_that_is_the_student_gives_zero(loss, tiny_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), tiny_model()) | ALONE | loss | {"rollout.temperature": 0.7}
    run_warm(tmp_path, settings)
    metrics = read_metrics(tmp_path / "run")[1]
    for name in ("loss", "loss_min", "loss_max", "reverse_kl"):
        assert metrics[f"distillation/{name}"] == pytest.approx(0, abs=1e-6)
    if loss is not TOP_K:  # A top k that is not renormalised still draws mass from the other tokens.
        assert metrics["actor/grad_norm"] < 1e-5


def with_ends(source, folder, end):
    """A copy of a model whose only end token is that one."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": end}
    (folder / "config.json").write_text(json.dumps(config))
    GenerationConfig(eos_token_id=end).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = SPECIAL[end]
    tokenizer.save_pretrained(folder)
    return folder


def test_two_teachers_take_their_own_rows_and_another_end_counts_as_the_students(tiny_model, tmp_path):
    student = with_ends(tiny_model(), tmp_path / "student", EOS_IDS[0])
    teachers = {"toy": with_ends(tiny_model("qwen3"), tmp_path / "teacher", EOS_IDS[1]), "other": tiny_model("mistral")}
    files = f"[{tmp_path / 'train.jsonl'},{write_rows(tmp_path / 'other.jsonl', 3, 'other')}]"
    settings = settings_for(tmp_path, student, None) | ALONE | {"data.train_files": files, "data.train_batch_size": 8}
    for name, path in teachers.items():
        settings |= {f"+distillation.teacher_models.{name}": f"{{key:{name},model_path:{path}}}"}
    settings |= {"data.val_files": files, "rollout.val_kwargs": "{n:2,temperature:1.0}"}
    run_warm(tmp_path, settings | {"trainer.validation_data_dir": tmp_path / "validation"})
    assert_step_is_plain(tmp_path, settings, teachers, EOS_IDS)
    responses = [line["response_ids"] for line in read_lines(tmp_path / "rollouts/1.jsonl")]
    assert {ids[-1] for ids in responses} > set(EOS_IDS)
    assert not any(set(ids[:-1]) & set(EOS_IDS) for ids in responses)
    assert GenerationConfig.from_pretrained(tmp_path / "run/global_step_1/actor/huggingface").eos_token_id == EOS_IDS

    for source, path in teachers.items():
        batch = padded([line for line in read_lines(tmp_path / "validation/0.jsonl") if line["data_source"] == source])
        own, theirs = (of_actions(every_log_prob(load_plain(each), batch), batch, EOS_IDS) for each in (student, path))
        logged = read_metrics(tmp_path / "run")[0][f"val-core/{source}/reverse_kl/mean@2"]
        assert logged == pytest.approx(plain.aggregate(own - theirs, batch.mask).item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"model.lora_rank": 4},
        {"rollout.long_tail.mode": "partial", "data.train_batch_size": 2},
        {f"{LOSS}.use_task_rewards": True, "actor.use_kl_loss": True},
        {"algorithm.rollout_correction": "{rollout_rs:token_k2,rollout_rs_threshold:1e-14}", **TOP_K},
    ],
    ids=["lora", "partial", "critic and reference", "rejection"],
)
def test_a_resumed_distillation_has_the_same_bits(more, tiny_model, tmp_path):
    for name, limits in [("whole", [3]), ("resumed", [2, 3])]:
        folder = tmp_path / name
        folder.mkdir()
        settings = settings_for(folder, tiny_model(), tiny_model("qwen3")) | ALONE | GRADIENT | more
        for limit in limits:
            run_warm(folder, settings | {"trainer.total_training_steps": limit})
    assert_same_bits(tmp_path / "whole", tmp_path / "resumed")
    assert read_metrics(tmp_path / "whole/run")[3]["distillation/loss"]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("engine", "more"),
    [
        ("vllm", TOP_K),
        slow("sglang", TOP_K),
        slow("vllm", {"distillation.nnodes": 1, "distillation.n_gpus_per_node": 1}),
        slow("sglang", {f"{LOSS}.loss_mode": "k1", **GRADIENT}),
    ],
)
def test_a_server_teaches_as_plain_code_does(engine, more, tiny_model, server_python, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), tiny_model("served")) | ALONE | more | {"trainer.max_restarts": 0}
    settings[f"{TEACHER}.inference"] = f"{{name:{engine},server_python:{server_python(engine)}}}"
    assert f"1 {engine} replica(s)" in run_warm(tmp_path, settings).output
    assert_step_is_plain(tmp_path, settings, {"toy": tiny_model("served")})


def test_a_teacher_with_another_vocabulary_is_refused_without_its_weights(tiny_model, tmp_path):
    shutil.copytree(tiny_model(), tmp_path / "teacher", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny_tokenizer([*SPECIAL, *reversed(VOCABULARY[len(SPECIAL) :])]).save_pretrained(tmp_path / "teacher")
    settings = settings_for(tmp_path, tiny_model(), tmp_path / "teacher")
    finished = run_warm(tmp_path, settings, check=False)
    finished.assert_refused(f"{TEACHER}.model_path", "another vocabulary", "'a' has the id 49 there, and 5 here")
    assert "Using 1 cpu" not in finished.output


OTHER = "+distillation.teacher_models.other"
SERVED = {f"{TEACHER}.inference.name": "vllm"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({f"{LOSS}.loss_mode": "k1"}, "k1 cannot be backpropagated"),
        ({"reward.custom_reward_function.path": None}, "use_task_rewards=false"),
        ({f"{TEACHER}.model_path": None}, "needs a teacher"),
        ({"model.override_config.vocab_size": 64}, "has a vocabulary of 50 ids, but the student has 64"),
        ({**TOP_K, f"{LOSS}.topk": 51}, "topk is more than the student's 50 tokens"),
        ({f"{OTHER}.model_path": "llama", f"{OTHER}.key": "a"}, "teacher_model.key is not set"),
        ({f"{OTHER}.model_path": "llama", f"{OTHER}.key": "a", f"{TEACHER}.key": "a"}, "have the key a"),
        (
            {f"{OTHER}.model_path": "llama", f"{OTHER}.key": "a", f"{TEACHER}.key": "b"},
            "line 1: its data_source is 'toy'",
        ),
        ({**SERVED, "rollout.temperature": 0.7}, "vllm scores only at 1"),
        ({**SERVED, "distillation.merge_end_tokens": True}, "cannot score those tokens as one"),
        ({f"{TEACHER}.inference.tensor_model_parallel_size": 2}, "its name is not vllm or sglang"),
        ({"distillation.nnodes": 1, f"{TEACHER}.num_replicas": 16}, "take 16 devices"),
        ({"rollout.replay_top_p": True, "rollout.top_p": 0.9}, "not supported with actor_rollout_ref.rollout.replay"),
    ],
)
def test_a_mistake_is_named(settings, message, tiny_model, tmp_path):
    own = {key: tiny_model(value) if value == "llama" else value for key, value in settings.items()}
    given = settings_for(tmp_path, tiny_model(), tiny_model()) | own | {"trainer.dry_run": True}
    run_warm(tmp_path, given, check=False).assert_refused(message)


def test_the_dry_run_gives_each_teacher_its_part_of_the_pool_and_names_idle_keys(tiny_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), tiny_model("qwen3")) | ALONE | {"trainer.dry_run": True}
    settings |= {"distillation.nnodes": 1, f"{TEACHER}.key": "toy", f"{TEACHER}.num_replicas": 2}
    settings |= {OTHER: f"{{key:b,model_path:{tiny_model()},num_replicas:1,tensor_model_parallel_size:2}}"}
    output = run_warm(tmp_path, settings | {"actor.entropy_coeff": 0.1, f"{TEACHER}.inference.n": 2}).output
    assert output.count("distillation: 1 node(s) x 2 cpu") == 2
    assert f"{TEACHER}: TP 1 x PP 1 x DP 2" in output and "teacher_models.other: TP 2 x PP 1 x DP 1" in output
    assert "use_task_rewards is false: actor_rollout_ref.actor.entropy_coeff" in output
    assert f"that teacher is no server: {TEACHER}.inference.n" in output
    assert "teacher_models.other teaches nothing" in output and "critic" not in output
