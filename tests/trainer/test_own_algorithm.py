"""The user's own estimators and losses: what they can ask for, the passes that follow, and the examples."""

import statistics
import textwrap

import numpy as np
import pytest
import torch

from configs.errors import Findings, LockstepError
from configs.roles import roles_of
from tests.support import plain
from tests.support.command import read_lines
from tests.support.in_process import start_roles
from tests.support.manual import ROOT, block
from tests.support.models import load_plain
from tests.support.ranks import add_noise, gradients, weights
from tests.support.sessions import config_with, scored
from trainer.learning.advantages import estimator_of
from trainer.learning.learner import Learner, LearnerState
from trainer.learning.plan import plan_update
from trainer.preflight.algorithm import check_algorithm, with_roles_asked_for
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ADVANTAGES, ENTROPY, LOG_PROBS

pytestmark = pytest.mark.usefixtures("user_code")

EXAMPLES = ROOT / "examples"
ESTIMATOR, LOSS = "algorithm.adv_estimator", "actor.policy_loss.loss_mode"
CORRECTION = "algorithm.rollout_correction"
HIGH_ENTROPY = {LOSS: f"{EXAMPLES}/high_entropy.py:high_entropy"}
SPLIT = {"actor.ppo_micro_batch_size_per_gpu": 1}
PROMPT = [2, 7, 8]
HEADER = """
import functools, json, pathlib
import numpy as np
from workers.training.objective import LossTerm
from workers.training.users.policy_loss import policy_loss
"""


@pytest.fixture
def learn(cpu_pool, tiny_model):
    def learn(settings, sessions, devices=1, step=1, before=lambda roles: None):
        usual = {"model.path": tiny_model(), ESTIMATOR: "grpo", "actor.optim.clip_grad": 1e9}
        config = with_roles_asked_for(config_with(usual | settings))
        roles = start_roles(config, cpu_pool(devices))
        before(roles)
        sections = config.algorithm, config.actor_rollout_ref, config.critic
        log = Learner(*sections, roles, LearnerState(0.0), total_steps=9).learn(sessions, step)
        return log, roles.actor.shards.call(gradients)[0]

    return learn


@pytest.fixture
def mine(tmp_path):
    def mine(source):
        (tmp_path / "mine.py").write_text(HEADER + textwrap.dedent(source))
        return f"{tmp_path}/mine.py:mine"

    return mine


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", ["turn_credit", "high_entropy", "self_imitation"])
def test_the_manual_shows_the_example_as_it_is(name):
    heading = f"# {name}.py\n"
    assert block(heading) == heading + (EXAMPLES / f"{name}.py").read_text()


def test_turn_credit_gives_the_gradient_of_plain_code(learn, tiny_model):
    """A session is its score and its outputs, and an output its turns with their rewards. Group c is uniform."""
    dialogues = [
        ("a", 2.0, [[([5, 6], 0.5), ([7], -1.0), ([8, 9], 0.0)]]),
        ("a", 0.0, [[([5], 1.0)], [([10, 11], 0.25), ([12], 0.0)]]),
        ("a", 1.0, [[([6, 6, 6], 0.0)]]),
        *[("c", 0.1, [[([13], 0.3), ([14], 0.0)]])] * 3,
    ]
    sessions, rows, returns = [], [], []
    for number, (group, score, outputs) in enumerate(dialogues):
        rewards = [reward for output in outputs for _, reward in output]
        session = scored(group, number, score + sum(rewards), [[]] * len(outputs))
        turn = 0
        for trajectory, output in zip(session.session.trajectories, outputs, strict=True):
            turns = []
            for tokens, reward in output:
                trajectory.append_response_tokens(tokens, [-1.0] * len(tokens))
                trajectory.add_turn_reward(reward)
                trajectory.append_response_tokens([20, 21], trainable=False)
                turns += [turn] * len(tokens)
                turn += 1
            rows.append((number, trajectory, turns))
        rewards[-1] += score
        returns.append([sum(0.5**gap * each for gap, each in enumerate(rewards[first:])) for first in range(3)])
        sessions.append(session)

    batch = plain.Padded.of(
        [PROMPT] * 7, *zip(*[(each.response_ids, each.loss_mask) for _, each, _ in rows], strict=True)
    )
    advantages = torch.zeros_like(batch.mask)
    for row, (number, _, turns) in enumerate(rows):
        peers = returns[:3] if number < 3 else returns[3:]
        own = [returns[number][turn] - statistics.mean(peer[turn] for peer in peers) for turn in turns]
        advantages[row, batch.mask[row] > 0] = torch.tensor(own)
    model = load_plain(tiny_model())
    log_probs, _ = plain.log_probs_and_entropy(model, batch)
    plain.aggregate(plain.policy_losses(log_probs, log_probs.detach(), advantages), batch.mask).backward()

    settings = {ESTIMATOR: f"{EXAMPLES}/turn_credit.py:turn_credit", "algorithm.estimator_kwargs.discount": 0.5}
    log, ours = learn(settings | {"rollout.agent.turn_rewards": "token"}, sessions)
    plain.assert_tensors_agree(ours, gradients_of(model))
    assert log.metrics["actor/zero_advantage_rows"] == 3 and "timing_s/old_log_prob" not in log.metrics
    assert (log.metrics["training/tokens_with_gradient"], log.metrics["training/groups_with_gradient"]) == (12, 1)
    assert log.advantages["a_1_1"] == pytest.approx(advantages[2][batch.mask[2] > 0].tolist())


RESPONSES = [
    [5],
    [6, 7],
    list(range(6, 14)),
    list(range(11, 20)),
    [8, 9, 10, 30],
    [20, 21, 22, 23, 24],
    [7] * 6,
    [9] * 5,
]
GROUPS, SCORES = "aaaabbcc", [1.0, -2.0, 0.5, 3.0, 1.0, 1.0, 0.0, 1.0]
SESSIONS = [scored(GROUPS[row], row, SCORES[row], [RESPONSES[row]]) for row in range(8)]


def top_share(entropy, mask, share):
    """By sorting. Rows that begin alike have the same entropies here, as they are in one padded batch."""
    ranked = sorted(entropy[mask > 0].tolist(), reverse=True)
    return mask * (entropy >= ranked[int(share * (len(ranked) - 1))] - 1e-6)


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        ({}, 1),
        (SPLIT, 2),
        ({**SPLIT, "actor.loss_agg_mode": "seq-mean-token-mean", "actor.loss_kwargs.share": 0.5}, 1),
        ({"actor.entropy_coeff": 0.1, "actor.loss_agg_mode": "seq-mean-token-sum"}, 1),
        pytest.param({**SPLIT, "actor.tensor_model_parallel_size": 2}, 2, marks=pytest.mark.slow),
        pytest.param({**SPLIT, "actor.pipeline_model_parallel_size": 2}, 2, marks=pytest.mark.slow),
    ],
)
def test_the_high_entropy_loss_equals_plain_code_in_two_updates_however_split(settings, devices, learn, tiny_model):
    """Group b has zero advantage. It runs no training pass, and still counts in the threshold and the divisor."""
    mode, bonus = settings.get("actor.loss_agg_mode", "token-mean"), settings.get("actor.entropy_coeff", 0.0)
    model, batch = load_plain(tiny_model("qwen2")), plain.Padded.of([PROMPT] * 8, RESPONSES)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.01)
    old, old_entropy = (each.detach() for each in plain.log_probs_and_entropy(model, batch))
    advantages, losses = torch.tensor(plain.grpo(SCORES, GROUPS))[:, None], []
    for rows in (slice(6), slice(6, 8)):
        chosen = top_share(old_entropy[rows], batch.mask[rows], settings.get("actor.loss_kwargs.share", 0.2))
        assert 0 < chosen.sum() < batch.mask[rows].sum()
        log_probs, entropy = plain.log_probs_and_entropy(model, batch.rows(rows))
        loss = plain.aggregate(plain.policy_losses(log_probs, old[rows], advantages[rows]), chosen, mode)
        loss = loss - bonus * plain.aggregate(entropy, batch.mask[rows], mode)
        optimizer.zero_grad(), loss.backward(), optimizer.step(), losses.append(loss.item())
    expected = {name: optimizer.state[each]["exp_avg"] * 10 for name, each in model.named_parameters()}

    two_updates = {"model.path": tiny_model("qwen2"), "actor.ppo_mini_batch_size": 2, "actor.optim.lr": 1e-2}
    log, ours = learn(HIGH_ENTROPY | two_updates | settings, SESSIONS, devices)
    assert log.metrics["actor/loss"] == pytest.approx(sum(losses) / 2, rel=1e-3)
    assert log.metrics["actor/zero_advantage_rows"] == (0 if bonus else 2)
    assert len(ours) > 5  # A pipeline's first stage has only some of the tensors.
    plain.assert_tensors_agree(ours, {name: expected[name] for name in ours}, 2e-3)


def test_the_high_entropy_example_does_not_split_a_tie_by_rounding(user_code):
    most_uncertain = user_code.function(f"{EXAMPLES}/high_entropy.py:most_uncertain", "")
    entropy = np.array([3, 3 + 5e-7, 3 - 5e-7, 3 + 1e-6, *np.linspace(0, 2, 6)], np.float32)
    assert most_uncertain(entropy).tolist() == [True] * 4 + [False] * 6


def test_the_imitation_term_gives_the_gradient_of_plain_code(learn, tiny_model):
    model, batch = load_plain(tiny_model()), plain.Padded.of([PROMPT] * 8, RESPONSES)
    log_probs, _ = plain.log_probs_and_entropy(model, batch)
    advantages = torch.tensor(plain.grpo(SCORES, GROUPS))[:, None]
    imitation = plain.aggregate(-log_probs, batch.mask * (advantages > 0))
    (plain.aggregate(plain.policy_losses(log_probs, log_probs.detach(), advantages), batch.mask) + imitation).backward()
    settings = {
        "actor.extra_terms": f"{EXAMPLES}/self_imitation.py:SelfImitation",
        "actor.loss_kwargs.imitation_coef": 1,
    }
    log, ours = learn(settings | SPLIT, SESSIONS, devices=2)
    plain.assert_tensors_agree(ours, gradients_of(model))
    assert log.metrics["actor/imitation_loss"] == pytest.approx(imitation.item(), rel=1e-5)
    assert log.metrics["actor/zero_advantage_rows"] == 2


WITNESS = """
    NAMES = "turns token_ids old_log_probs old_entropy ref_log_probs stop_reasons data_sources step".split()

    def note(who, given, **more):
        seen = {name: given[name] for name in NAMES} | more
        with pathlib.Path(__file__).with_name(who).open("a") as file:
            print(json.dumps(seen, default=lambda array: array.tolist()), file=file)

    def estimator(sessions, config, entropy, turns, token_ids, old_log_probs, old_entropy, ref_log_probs,
                  stop_reasons, data_sources, step, scale):
        note("estimator", locals(), entropy=entropy)
        return sessions.per_action(scale * sessions.totals)

    def weigh(advantages, sequences, turns, token_ids, old_log_probs, old_entropy, ref_log_probs,
              stop_reasons, data_sources, step):
        note("weights", locals(), sequences=sequences)
        return 1 + turns

    @policy_loss(weights=weigh)
    def mine(actions, config, entropy, turns, token_ids, old_log_probs, old_entropy, ref_log_probs,
             stop_reasons, data_sources, step, *, bonus):
        note("loss", locals())
        is_cut = actions.per_action(stop_reasons == "finish_length")
        return -actions.advantages * actions.log_probs * (1 + is_cut) - bonus * entropy
"""


@pytest.mark.parametrize("correction", ["none", "rejection", "bypass"])
def test_each_function_sees_what_plain_code_computes(correction, learn, mine, tiny_model, tmp_path):
    """The actor differs from the reference. The engine is far off at the token 9, which rejection takes out."""
    outputs = [[5, 20, 6, 9], [7, 8], [9, 10, 20, 11]]
    masks = [[1, 0, 1, 1], [1, 1], [1, 1, 0, 1]]
    sessions = [
        scored("a", 0, 5.0, [[]], source="unseen"),
        scored("a", 1, 1.0, [[], *outputs[:2]], masks=[[], *masks[:2]], metadata={"stop_reason": "solved"}),
        scored("b", 0, -1.0, outputs[2:], masks=masks[2:], source="maths", metadata={"stop_reason": "finish_length"}),
    ]
    model, batch = load_plain(tiny_model()), plain.Padded.of([PROMPT] * 3, outputs, masks)
    reference = plain.log_probs_and_entropy(model, batch)[0].detach()

    def drift(roles):
        roles.actor.shards.call(add_noise, "mlp", 0.05)
        model.load_state_dict(roles.actor.shards.call(weights)[0], strict=False)
        engine = plain.log_probs_and_entropy(model, batch)[0].detach() - 0.01 - 5 * (batch.ids[:, 1:] == 9)
        for row, trajectory in enumerate([*sessions[1].session.trajectories[1:], sessions[2].session.final]):
            trajectory.rollout_log_probs = engine[row, 2 : 2 + len(outputs[row])].tolist()

    settings = {LOSS: mine(WITNESS), ESTIMATOR: f"{tmp_path}/mine.py:estimator"}
    settings |= {"algorithm.estimator_kwargs.scale": 2, "actor.loss_kwargs.bonus": 0.3}
    settings |= {
        "none": {},
        "rejection": {f"{CORRECTION}.rollout_rs": "token_k2", f"{CORRECTION}.rollout_rs_threshold": 1},
        "bypass": {f"{CORRECTION}.bypass_mode": True},
    }[correction]
    log, ours = learn(settings, sessions, step=7, before=drift)

    log_probs, entropy = plain.log_probs_and_entropy(model, batch)
    ids = batch.ids[:, 1:]
    kept = (batch.mask > 0) & ((ids != 9) | (correction != "rejection"))
    turns = torch.zeros_like(ids)
    turns[batch.mask > 0] = torch.tensor([0, 1, 1, 2, 2, 0, 0, 1])
    old = log_probs - (0.01 + 5 * (ids == 9)) * (correction == "bypass")
    per_action = {"turns": turns, "token_ids": ids, "old_log_probs": old, "old_entropy": entropy}
    per_action["ref_log_probs"] = reference
    assert (reference - log_probs)[kept].abs().min() > 1e-4
    for who, owners in [("estimator", [0, 1]), ("weights", [0, 0, 1]), ("loss", [0, 0, 1])]:
        [seen] = read_lines(tmp_path / who)
        order = np.argsort(seen["token_ids"], kind="stable")  # A micro-batch has its own order of sequences.
        for name, expected in per_action.items():
            pairs = sorted(zip(np.take(seen["token_ids"], order), np.take(seen[name], order), strict=True))
            plain_pairs = sorted(zip(ids[kept].tolist(), expected[kept].tolist(), strict=True))
            np.testing.assert_allclose(pairs, plain_pairs, atol=2e-5, err_msg=f"{who}: {name}")
        described = [[("solved", "toy"), ("finish_length", "maths")][owner] for owner in owners]
        assert sorted(zip(seen["stop_reasons"], seen["data_sources"], strict=True)) == sorted(described)
        assert seen["step"] == 7 and seen.get("entropy", seen["old_entropy"]) == seen["old_entropy"]
    assert read_lines(tmp_path / "weights")[0]["sequences"] == kept.nonzero()[:, 0].tolist()

    losses = -torch.tensor([2.0, 2.0, -4.0])[:, None] * log_probs - 0.3 * entropy
    plain.aggregate(losses, kept * (1 + turns)).backward()
    plain.assert_tensors_agree(ours, gradients_of(model))
    assert np.isnan(log.advantages["b_0_0"]).tolist() == [correction == "rejection", False, False]


@pytest.mark.parametrize("bypass", [False, True])
def test_a_loss_gets_the_old_entropy_in_every_update_with_no_pass_for_the_first(bypass, learn, mine, tiny_model):
    source = """
        def mine(actions, config, old_entropy):
            return -actions.advantages * actions.log_probs, {"seen": old_entropy}
    """
    sessions = [scored(GROUPS[row], row, SCORES[row], [RESPONSES[row]]) for row in range(8)]
    for each in sessions:
        each.session.final.rollout_log_probs = [-1.0] * len(each.session.final.response_ids)
    batch = plain.Padded.of([PROMPT] * 8, RESPONSES)
    entropy = plain.log_probs_and_entropy(load_plain(tiny_model()), batch)[1]
    means = [plain.aggregate(entropy[rows], batch.mask[rows]).item() for rows in (slice(6), slice(6, 8))]
    settings = {LOSS: mine(source), f"{CORRECTION}.bypass_mode": bypass, "actor.optim.lr": 0.1, "actor.ppo_epochs": 2}
    metrics = learn(settings | {"actor.ppo_mini_batch_size": 2}, sessions)[0].metrics
    assert metrics["actor/seen"] == pytest.approx(sum(means) / 2, rel=1e-5)
    assert "timing_s/old_log_prob" not in learn(settings, sessions)[0].metrics


@pytest.mark.parametrize(
    ("key", "source", "expected"),
    [
        (ESTIMATOR, "def mine(a, b): ...", (False, "first update", True, "")),
        (ESTIMATOR, "def mine(step, entropy, **rest): ...", (False, "first update", True, "")),
        (ESTIMATOR, "def mine(a, b, turns, step): ...", (False, "first update", True, "step turns")),
        (ESTIMATOR, "mine = functools.partial(lambda a, b, step: 0, step=3)", (False, "first update", True, "")),
        (ESTIMATOR, "def mine(a, b, entropy): ...", (False, "own pass", True, "old_entropy")),
        (ESTIMATOR, "def mine(a, b, old_log_probs): ...", (False, "own pass", True, "")),
        (ESTIMATOR, "def mine(a, b, ref_log_probs=None): ...", (True, "first update", True, "ref_log_probs")),
        (LOSS, "def mine(a, b): ...", (False, "first update", False, "")),
        (LOSS, "def mine(a, b, entropy, old_entropy): ...", (False, "first update", False, "old_entropy")),
        (LOSS, "def mine(a, b, ref_log_probs): ...", (True, "first update", False, "ref_log_probs")),
        (LOSS, "@policy_loss(weights=lambda turns: 0)\ndef mine(a, b): ...", (False, "first update", False, "turns")),
        (LOSS, "@policy_loss(weights=lambda old_log_probs: 0)\ndef mine(a, b): ...", (False, "own pass", False, "")),
        (
            LOSS,
            "mine = functools.partial(policy_loss(weights=lambda old_entropy: 0)(lambda a, b, c: 0), c=1)",
            (False, "own pass", False, "old_entropy"),
        ),
        (
            LOSS,
            "@policy_loss(weights=lambda ref_log_probs: 0, zero_advantage_has_no_gradient=True)\ndef mine(a, b): ...",
            (True, "first update", True, "ref_log_probs"),
        ),
    ],
)
def test_what_a_function_asks_for_decides_the_roles_and_the_passes(key, source, expected, mine):
    config = with_roles_asked_for(config_with({ESTIMATOR: "grpo", key: mine(source)}))
    plan = plan_update(config.algorithm, config.actor_rollout_ref, None)
    has_reference = "reference" in [role.name for role in roles_of(config)]
    assert [forward.role for forward in plan.forward_passes] == ["reference"] * has_reference
    reads = " ".join(sorted({column.name for column in plan.reads} - {"advantages", "old_log_probs"}))
    assert (has_reference, plan.start_from, plan.skips_zero_advantage, reads) == expected


@pytest.mark.parametrize(
    ("key", "source", "settings", "message"),
    [
        (ESTIMATOR, "def mine(a, b, entrophy): ...", {}, r"entrophy, which nothing fills.*Did you mean entropy\?"),
        (ESTIMATOR, "def mine(a, b, beta): ...", {}, "Set algorithm.estimator_kwargs.beta"),
        (ESTIMATOR, "def mine(a): ...", {}, r"must take \(sessions, config\) first"),
        (ESTIMATOR, "def mine(a, b, beta=1, **rest): ...", {"beat": 2}, r"kwargs.beat is no parameter.*mean beta\?"),
        (ESTIMATOR, "def mine(a, b, step): ...", {"step": 2}, "kwargs.step: Lockstep itself fills"),
        (LOSS, "def mine(a, b): ...", {"beta": 2}, "loss_kwargs.beta is no parameter of .*mine.py:mine"),
        (LOSS, "@policy_loss(weights=lambda entropy: 0)\ndef mine(a, b): ...", {}, r"weights=.*mean old_entropy\?"),
        (LOSS, "@policy_loss(weights=0.2)\ndef mine(a, b): ...", {}, "not a callable"),
        ("actor.extra_terms", "def mine(): ...", {}, "must be a subclass of"),
        ("actor.extra_terms", "class mine(LossTerm): ...", {}, "(?s)mine failed.*abstract"),
    ],
)
def test_a_parameter_or_a_key_without_its_partner_is_named(key, source, settings, message, mine):
    section = "algorithm.estimator_kwargs" if key == ESTIMATOR else "actor.loss_kwargs"
    config = config_with({key: mine(source), **{f"{section}.{name}": value for name, value in settings.items()}})
    findings = Findings()
    check_algorithm(with_roles_asked_for(config), findings)
    with pytest.raises(LockstepError, match=message):
        findings.raise_any()


@pytest.mark.parametrize(
    ("declared", "body", "message"),
    [
        ("zero_advantage_has_no_gradient=True", "actions.log_probs.square()", "is not 0 where the advantages are"),
        ("zero_advantage_has_no_gradient=True", "usual + actions.log_ratio", "is not 0 where"),
        ("zero_advantage_has_no_gradient=True", "usual + entropy - entropy.detach()", "is not 0 where"),
        ("weights=lambda advantages: -advantages", "usual", "negative or not finite"),
        ("weights=lambda advantages: advantages.mean()", "usual", "not one number for each of 2 actions"),
        ("weights=lambda advantages: advantages.sort()", "usual", "read-only"),
    ],
)
def test_a_wrong_declaration_stops_the_update(declared, body, message, mine):
    source = f"""
        @policy_loss({declared})
        def mine(actions, config, entropy):
            usual = -actions.advantages * actions.log_probs
            return {body}
    """
    config = config_with({LOSS: mine(source)})
    objective = plan_update(config.algorithm, config.actor_rollout_ref, None).actor_objective
    batch = TokenBatch.of([[2]], [[5, 6]], [[1, 1]], [0]).with_columns({ADVANTAGES: np.ones(2)})
    outputs = {column: torch.ones(2, requires_grad=True) for column in (LOG_PROBS, ENTROPY)}
    with pytest.raises(LockstepError, match=message):
        objective.evaluate(outputs, objective.prepare(batch))


@pytest.mark.parametrize(("settings", "values"), [({}, {}), ({"algorithm.estimator_kwargs.step": 2}, {"step": 2})])
def test_an_offered_name_with_a_default_is_a_hyper_parameter(settings, values, mine, caplog):
    function = mine("def mine(a, b, step=0.5, turns=None): ...")
    config = config_with({ESTIMATOR: function, LOSS: function, **settings})
    parameters = estimator_of(config.algorithm).parameters
    assert (parameters.asked, parameters.values) == (["turns"], values)
    check_algorithm(config, Findings())
    assert caplog.text.count("the parameter step has a default, and keeps it") == 2 - len(settings)
