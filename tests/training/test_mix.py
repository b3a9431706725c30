"""Mixtures by tokens, and a budget in tokens."""

import random
from fractions import Fraction

import numpy as np
import pytest

from seqtool.config import TrainConfig
from seqtool.training.orders import SetItems
from seqtool.training.schedule import Schedule
from tests.cli import command_line, seqtool, write_jsonl
from tests.scale import launch
from tests.training import plain
from tests.training.plain import metrics, record

MIX = ["train.mix.long=70", "train.mix.short=30"]


def random_sets(rng):
    sets, first = [], 0
    for number in range(rng.integers(1, 5)):
        longest = rng.choice([1, 10, 1000])
        targets = rng.integers(1, longest + 1, rng.choice([1, 7, 300]))
        sets.append(SetItems(f"set{number}", first, targets))
        first += len(targets)
    return sets


def plain_mix(sets, mix, seed, count):
    """Take one item after another from the set whose next item's middle is due first."""
    queues = [[] for _ in sets]
    epochs, tokens, items = [0] * len(sets), [0] * len(sets), []
    while len(items) < count:
        due = []
        for number, own in enumerate(sets):
            if not queues[number]:
                rng = np.random.default_rng([seed, number + 1, epochs[number]])
                queues[number] = rng.permutation(len(own.targets)).tolist()
                epochs[number] += 1
            middle = tokens[number] + Fraction(int(own.targets[queues[number][0]]), 2)
            if mix[own.name]:
                due.append((middle / mix[own.name], number))
        _, number = min(due)
        place = queues[number].pop(0)
        tokens[number] += int(sets[number].targets[place])
        items.append(sets[number].first + place)
    return items, tokens


@pytest.mark.parametrize("seed", range(12))
def test_any_step_of_a_mix_is_that_of_a_plain_loop_from_the_start(seed):
    rng = np.random.default_rng(seed)
    sets = random_sets(rng)
    mix = {own.name: int(rng.integers(0, 9)) + (own.first == 0) for own in sets}
    schedule = Schedule(TrainConfig(steps=150, batch_size=5, mix=mix), sets, seed, lr=1)
    items, tokens = plain_mix(sets, mix, seed, 750)
    for step in rng.permutation(150)[:40].tolist():
        assert schedule.items(step + 1).tolist() == items[5 * step : 5 * step + 5]
    assert [share.tokens for share in schedule.set_shares()] == tokens
    assert schedule.used_items().tolist() == sorted(set(items))
    assert set(items) <= set(np.concatenate(schedule.waves()))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("mixed", [False, True])
def test_a_budget_in_tokens_takes_the_fewest_steps_that_reach_it(seed, mixed):
    rng = np.random.default_rng(seed)
    sets = random_sets(rng)
    targets = np.concatenate([own.targets for own in sets])
    budget = int(rng.integers(1, min(3 * targets.sum(), 3000)))
    mix = {own.name: 1 + own.first % 3 for own in sets} if mixed else {}
    schedule = Schedule(TrainConfig(tokens=budget, batch_size=4, mix=mix), sets, seed, lr=1)
    steps = [schedule.items(step + 1) for step in range(schedule.steps)]
    counts = [targets[items].sum() for items in steps]
    assert sum(counts[:-1]) < budget <= sum(counts)
    used = np.concatenate(steps)
    for own, share in zip(sets, schedule.set_shares(), strict=True):
        is_own = (used >= own.first) & (used < own.first + len(own.targets))
        assert share.tokens == targets[used[is_own]].sum()
        assert share.epochs == pytest.approx(share.tokens / own.targets.sum())


def test_an_order_too_long_for_memory_is_numpys_permutation_all_the_same():
    sets = [SetItems("data", 0, np.ones(200_000, np.int64))]
    schedule = Schedule(TrainConfig(batch_size=1000, tokens=300_500), sets, seed=3, lr=1)
    expected = np.random.default_rng([3, 1]).permutation(200_000)
    assert schedule.steps == 301
    assert schedule.items(301).tolist() == expected[100_000:101_000].tolist()


def test_a_far_step_is_found_without_going_through_the_others():
    sets = [SetItems("a", 0, np.arange(1, 50)), SetItems("b", 49, np.array([900, 1100]))]
    train = TrainConfig(steps=10**12, mix={"a": 0.25, "b": 0.75})
    shares = Schedule(train, sets, seed=0, lr=1).set_shares()
    assert [share.share for share in shares] == pytest.approx([0.25, 0.75], abs=1e-9)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """The long set's rows have about fifteen times the tokens of the short one's."""
    rng = random.Random(0)
    folder = tmp_path_factory.mktemp("sets")
    settings = []
    for name, rows, most in (("long", 200, 60), ("short", 40, 3)):
        lengths = [rng.randint(most // 3, most) for _ in range(rows)]
        texts = [" ".join(f"w{rng.randrange(3, 97)}" for _ in range(n)) for n in lengths]
        path = write_jsonl(folder / f"{name}.jsonl", [{"text": text} for text in texts])
        settings.append(f"data.sets.{name}={path}")
    return settings


def arguments(llama, sets, folder, *more):
    more = ["train.batch_size=32", "train.schedule=constant", *more]
    return ["train", f"model={llama}", *sets, f"output.dir={folder}", *more]


def test_sets_get_their_shares_on_one_rank_on_two_and_after_a_resume(llama, sets, tmp_path):
    settings = [*MIX, "train.tokens=3000"]
    outcome = seqtool(*arguments(llama, sets, tmp_path / "one", *settings))
    assert outcome.code == 0, outcome.stderr
    result = record(tmp_path / "one")["result"]
    lines = metrics(tmp_path / "one")
    assert result["tokens"] - lines[-1]["tokens"] < 3000 <= result["tokens"]
    assert sum(own["tokens"] for own in result["sets"].values()) == result["tokens"]
    assert result["sets"]["long"]["tokens"] / result["tokens"] == pytest.approx(0.7, abs=0.01)
    assert result["sets"]["long"]["epochs"] < 1 < result["sets"]["short"]["epochs"]
    assert f"{result['sets']['short']['epochs']:.2f}" in outcome.stdout

    # The same shares may be written in another way.
    for more in ([*MIX, "train.tokens=1000"], ["train.mix={long:0.7,short:0.3}", settings[-1]]):
        assert command_line(*arguments(llama, sets, tmp_path / "resumed", *more)).code == 0
    plain.assert_same_run(tmp_path / "resumed", tmp_path / "one")

    launch.succeeds(2, *arguments(llama, sets, tmp_path / "two", *settings))
    for line, on_two in zip(lines, metrics(tmp_path / "two"), strict=True):
        assert on_two == pytest.approx(line, rel=1e-4)

    checked = seqtool("collate-check", *arguments(llama, sets, tmp_path / "check", *settings)[1:])
    assert record(tmp_path / "check", "check.json")["sets"] == result["sets"]
    assert f"{result['sets']['short']['tokens']:,}" in checked.stdout

    other = seqtool(*arguments(llama, sets, tmp_path / "one", *settings, "train.mix.long=30"))
    assert other.code == 2 and "train.mix: was" in other.stderr
    shorter = seqtool(*arguments(llama, sets, tmp_path / "one", *MIX, "train.tokens=500"))
    assert shorter.code == 2 and "train.tokens: was 3000" in shorter.stderr


def test_a_reference_scores_all_that_a_mix_reaches(llama, tmp_path):
    rows = plain.pairs(20)
    sets = [
        f"data.sets.long={write_jsonl(tmp_path / 'a.jsonl', rows[:17])}",
        f"data.sets.short={write_jsonl(tmp_path / 'b.jsonl', rows[17:])}",
    ]
    settings = [*MIX, "objective=dpo", "train.batch_size=3", "train.lr=0"]
    for steps in (2, 6):
        outcome = seqtool(
            *arguments(llama, sets, tmp_path / "run", *settings, f"train.steps={steps}")
        )
        assert outcome.code == 0, outcome.stderr
    assert [line["loss"] for line in metrics(tmp_path / "run")] == pytest.approx([np.log(2)] * 6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.mix.long=1", "train.mix.shrt=1"], "no such data set. Did you mean 'short'?"),
        (["train.mix.long=0.7"], "train.mix gives short no share"),
        (["train.mix.long=70%", "train.mix.short=30"], "train.mix.long is a number from 0 on"),
        (["train.mix.long=-1", "train.mix.short=3"], "train.mix.long is a number from 0 on"),
        (["train.mix.long=0", "train.mix.short=0"], "nothing to train on"),
        (["train.steps=3", "train.tokens=100"], "either train.steps or train.tokens"),
    ],
)
@pytest.mark.parametrize("command", ["train", "collate-check"])
def test_a_mix_that_cannot_be_meant_is_refused(llama, sets, tmp_path, command, settings, message):
    outcome = seqtool(command, *arguments(llama, sets, tmp_path, *settings)[1:])
    assert outcome.code == 2 and message in outcome.stderr
