"""Sweeps over checkpoints: the glob, the curve, the shared tokens and the closing table."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

from seqtool.config import ModelConfig
from seqtool.data import token_store
from seqtool.data.tokenize.encoder import Encoder
from seqtool.models.training_place import training_place
from seqtool.report.console.render import print_views
from seqtool.report.sweep import JobResult, sweep_table
from seqtool.runs.record import RunRecord
from seqtool.tasks.encoder import TaskEncoder
from seqtool.types import TokenizerInfo
from tests.cli import Outcome, command_line, write_jsonl
from tests.models import GPT2
from tests.report.test_trackers import as_dict, wandb_records
from tests.scale import launch
from tests.training import plain

RELEASED = Path(__file__).parents[1] / "released/v1"
GLOB = "model=run/*"
HELD = ["+data=held.jsonl"]
QUIZ = ["+data=quiz.jsonl", "task.prompt=q", "task.choices=options", "task.answer=right"]
SCORING = [
    ("eval-ppl", HELD, "documents.jsonl"),
    ("eval-tasks", [*QUIZ, "task.shots=2", "task.shot_order=fresh"], "items.jsonl"),
    ("score-logprobs", [*HELD, "score.offsets=true"], "scores.jsonl"),
]


@pytest.fixture(autouse=True)
def in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "work"))


@pytest.fixture
def tokenised(monkeypatch):
    """The index of each row that an encoder was given."""
    seen = []
    for kind in (Encoder, TaskEncoder):

        def encode(self, rows, real=kind.encode):
            seen.extend(row.index for row in rows)
            return real(self, rows)

        monkeypatch.setattr(kind, "encode", encode)
    return seen


def sweep(*arguments, command="eval-ppl", code=0):
    outcome = command_line(command, "-m", *arguments, "output.dir=curve")
    assert outcome.code == code, outcome.stderr
    return outcome


def results():
    paths = Path("curve").glob("*/results.json")
    return {int(path.parent.name): json.loads(path.read_text()) for path in paths}


def models():
    return {job: own["config"]["model"]["path"] for job, own in results().items()}


def table(outcome):
    """The closing table's lines, each as its cells."""
    lines = outcome.stdout[outcome.stdout.rindex("\njob ") + 1 :].split("\n\n")[0].splitlines()
    assert max(map(len, lines)) <= 80
    return [re.split(r"\s{2,}", line.strip()) for line in lines if "─" not in line]


def scalars(folder, key="valid/held/loss"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(key)]


def test_a_trainers_checkpoints_become_one_curve():
    for ignored in ("checkpoint-6.damaged", ".checkpoint-7.partial", "tmp-checkpoint-9"):
        shutil.copytree("run/checkpoint-4", Path("run", ignored))
    Path("run/README.md").touch()
    outcome = sweep(*HELD, "model=base,run/*,./run/checkpoint-8", "logger=tensorboard")
    found = results()
    assert models() == {0: "base", **{n: f"run/checkpoint-{4 * n}" for n in (1, 2, 3)}}
    assert found[0]["provenance"]["model"]["training"] is None
    place = found[2]["provenance"]["model"]["training"]
    assert place == {"step": 8, "epoch": 2.0, "tokens": 128, "run": place["run"]}
    assert found[2]["datasets"]["held"]["train_tokens"] == 128
    curve = Path("curve/tensorboard", place["run"])
    assert scalars(curve) == [
        (4 * n, pytest.approx(found[n]["overall"]["loss"])) for n in (1, 2, 3)
    ]
    assert scalars(curve, "train_tokens") == [(4, 64), (8, 128), (12, 192)]
    assert "Warning" not in outcome.stderr

    own = found[3]["overall"]
    ends = " to ".join(f"{end:.4f}" for end in own["loss_ci"])
    assert table(outcome)[4][:5] == ["3", "checkpoint-12", "12", f"{own['loss']:.4f}", ends]
    advice = shlex.split(outcome.stdout.splitlines()[-1].partition(": seqtool ")[2])
    assert advice == ["compare", "curve"] and command_line(*advice).code == 0


def test_seqtools_own_checkpoints_become_one_curve():
    settings = ["train.steps=3", "train.save_every=1", "train.keep_checkpoints=3"]
    assert command_line("train", *HELD, "model=base", *settings, "output.dir=own").code == 0
    sweep(*HELD, "model=own/checkpoints/*,own/model")
    lines = [json.loads(line) for line in Path("own/metrics.jsonl").read_text().splitlines()]
    places = [results()[job]["provenance"]["model"]["training"] for job in range(4)]
    assert [(p["step"], p["epoch"], p["tokens"]) for p in places] == [
        (step, lines[step - 1]["epoch"], sum(line["tokens"] for line in lines[:step]))
        for step in (1, 2, 3, 3)
    ]
    assert len({place["run"] for place in places}) == 1


def test_an_older_checkpoints_tokens_come_from_the_metrics():
    run = shutil.copytree(RELEASED / "stopped/lora", Path("old"))
    model = ModelConfig("old/checkpoints/step-000003")
    place = training_place(model)
    assert (place.step, place.epoch, place.tokens) == (3, 1.0, 8 + 52 + 4)  # one step is unlogged
    lines = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text(lines[1] + "\n")
    assert (training_place(model).step, training_place(model).tokens) == (3, None)


def test_what_a_trainers_state_does_not_tell_is_null(caplog):
    state = Path("run/checkpoint-8/trainer_state.json")
    more = {"num_input_tokens_seen": 0, "best_model_checkpoint": "run/checkpoint-4"}
    state.write_text(json.dumps(json.loads(state.read_text()) | more))
    place = training_place(ModelConfig("run/checkpoint-8"))
    assert (place.step, place.tokens) == (8, None)
    shutil.copy(state, "run")  # beside the last state, there may be the best step's weights
    assert training_place(ModelConfig("run")).step is None
    state.write_text("{")
    assert training_place(ModelConfig("run/checkpoint-8")).step is None
    assert "trainer_state.json cannot be read" in caplog.text


def test_runs_and_settings_each_get_a_curve_in_wandb():
    import wandb

    shutil.copytree("run", "other/run")
    pattern = "model=run/*-[48],other/run/*-4"
    outcome = sweep(*HELD, pattern, "protocol.window=4,8", "logger=wandb")
    wandb.teardown()
    steps = {}
    for path in Path("curve").glob("wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        run = next(record.run.run_id for record in records if record.HasField("run"))
        rows = (as_dict(r.history.item) for r in records if r.HasField("history"))
        steps.setdefault(run, set()).update(row["step"] for row in rows)
    assert sorted(map(sorted, steps.values())) == [[4], [4], [4, 8], [4, 8]]
    assert outcome.stdout.splitlines()[-1].endswith("compare curve/1 curve/3 curve/5")


def test_the_users_step_wins_and_a_shared_one_is_warned_of():
    tracked = ["logger=tensorboard", "logger.name=mine"]
    outcome = sweep(*HELD, "model=run/*-[48]", *tracked, "logger.step=7")
    assert outcome.stderr.count("jobs 0, 1 all land on step 7") == 1
    assert [step for step, _ in scalars("curve/tensorboard/mine")] == [7, 7]
    lone = command_line("eval-ppl", *HELD, "model=run/checkpoint-12", *tracked, "output.dir=lone")
    assert lone.code == 0 and scalars("lone/tensorboard/mine", "epoch") == [(12, 3)]


@pytest.mark.parametrize("key", ["model", "model.path"])
@pytest.mark.parametrize("name", ["a, b=[1] é", 'it\'s "${x}" [red]*'])
def test_odd_characters_in_a_globs_folder(key, name):
    Path("run").rename(name)
    arguments = *HELD, f"{key}={name}/checkpoint-?"
    sweep(*arguments)
    assert models() == {0: f"{name}/checkpoint-4", 1: f"{name}/checkpoint-8"}
    shutil.rmtree(Path(name, "checkpoint-4"))
    assert table(sweep(*arguments))[1][:2] == ["1", "8"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "model=base,rnu/*"], "nothing matches rnu/*"),
        (["-m", "model=ru*"], "matches no checkpoint or model, only run. Did you mean ru*/* ?"),
        ([GLOB], "matches 3 checkpoints. To run each, add -m."),
    ],
)
def test_a_glob_that_cannot_run_says_why(arguments, message):
    outcome = command_line("eval-ppl", *HELD, *arguments, "output.dir=curve")
    assert outcome.code == 2 and message in outcome.stderr and not Path("curve").exists()


def test_checkpoints_without_a_tokenizer_take_the_one_that_is_named():
    for path in Path("run").glob("*/tokenizer*"):
        path.unlink()
    assert "Name one with model.tokenizer" in sweep(*HELD, "model=run/*-4", code=2).stderr
    sweep(*HELD, GLOB, "model.tokenizer=base")
    assert len(results()) == 3


def test_a_rerun_keeps_the_finished_jobs_as_checkpoints_come_and_go():
    Path("run/checkpoint-12").rename("later")
    sweep(*HELD, GLOB)
    before = results()
    Path("later").rename("run/checkpoint-12")
    shutil.rmtree("run/checkpoint-4")
    outcome = sweep(*HELD, "model=base,./run/*")
    assert outcome.stderr.count("This run had finished") == 1
    assert before == {n: results()[n] for n in before}
    assert (models()[2], models()[3]) == ("base", "./run/checkpoint-12")
    assert [row[0] for row in table(outcome)[1:]] == ["2", "1", "3"]
    assert "also holds 1 job of an earlier sweep" in outcome.stdout

    refused = sweep(*HELD, GLOB, "protocol.window=4", code=2)
    assert [row[-1] for row in table(refused)[1:]] == ["failed", "failed"]
    assert "seqtool compare" not in refused.stdout


def test_jobs_in_several_output_dirs_are_compared_by_name():
    outcome = command_line("eval-ppl", "-m", *HELD, "model=base", "output.dir=a,b")
    assert outcome.stdout.endswith("seqtool compare a/0 b/1\n")


def test_a_link_that_moves_on_is_not_refused():
    Path("run/best").symlink_to("checkpoint-4")
    sweep(*HELD, "model=run/best,run/*-8")
    Path("run/best").unlink()
    Path("run/best").symlink_to("checkpoint-12")
    sweep(*HELD, "model=run/best,run/*-8")
    assert [Path(models()[job]).name for job in range(3)] == [f"checkpoint-{n}" for n in (4, 8, 12)]


def test_many_long_settings_fit_80_columns_with_whole_numbers(capsys):
    record = RunRecord.read(RELEASED / "finished/eval/results.json")
    keys = ("model.tokenizer", "protocol.window", "score.temperature", "data.template_date")
    jobs = [JobResult(n, dict.fromkeys(keys, f"x{n}" * 40), 123456, record, "") for n in "12"]
    print_views(sweep_table(jobs))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80
    rows = table(Outcome(0, printed, ""))
    (row,) = (row for row in rows if row[0] == "2" and len(row) > 1)
    assert row[1:4] == ["123,456", "4.7431", "4.5484 to 4.9378"]


def test_a_saved_copy_of_a_real_tokenizer_is_the_same_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    def key(place, **options):
        tokenizer = AutoTokenizer.from_pretrained(place, **options)
        return token_store.vocabulary_key(TokenizerInfo(tokenizer, 50257, 1024))

    used = AutoTokenizer.from_pretrained(GPT2)
    used(["As a Trainer's collator calls it."], truncation=True, max_length=5)
    used.save_pretrained(tmp_path / "copy")
    assert key(GPT2) == key(tmp_path / "copy") != key(GPT2, add_prefix_space=True)


@pytest.mark.parametrize(("command", "settings", "lines"), SCORING)
def test_data_is_tokenised_once(command, settings, lines, tokenised):
    sweep(*settings, "model=base,run/*", command=command)
    assert tokenised == list(range(12))
    assert {path.name for path in Path("curve").iterdir()} == {*"0123", "multirun.yaml", "tokens"}
    assert command_line(command, *settings, "model=run/checkpoint-12", "output.dir=lone").code == 0
    assert Path("lone", lines).read_text() == Path("curve/3", lines).read_text()


def test_jobs_with_other_blocks_share_their_tokens(tokenised):
    write_jsonl(Path("many.jsonl"), [{"text": f"w{3 + n % 90} w5"} for n in range(1100)])
    sweep("+data=many.jsonl", "model=base", "collator.max_tokens=8192,1024")
    assert tokenised == list(range(1100))
    assert results()[0]["overall"]["loss"] == pytest.approx(results()[1]["overall"]["loss"])


def test_a_tokenizer_with_the_same_vocabulary_and_other_rules_shares_nothing(tokenised):
    from tokenizers import Tokenizer, normalizers

    core = Tokenizer.from_file("run/checkpoint-8/tokenizer.json")
    core.normalizer = normalizers.Replace("w4", "w9")
    core.save("run/checkpoint-8/tokenizer.json")
    sweep(*HELD, GLOB)
    assert tokenised == 2 * list(range(12))


def test_a_row_that_changes_between_jobs_is_tokenised_anew(tokenised, monkeypatch):
    from seqtool.prepare import scoring

    lines = Path("held.jsonl").read_text().splitlines(keepends=True)
    edited = "".join([lines[0].replace("w3", "w9"), *lines[1:]])
    monkeypatch.setattr(scoring, "track", lambda *_: Path("held.jsonl").write_text(edited))
    sweep(*HELD, "model=run/*-[48]")
    assert tokenised == 2 * list(range(12))
    assert results()[0]["provenance"]["data"] != results()[1]["provenance"]["data"]


def test_nothing_is_stored_where_nothing_is_shared(monkeypatch):
    other = shutil.copytree("base", "other") + "/tokenizer.json"
    Path(other).write_text(Path(other).read_text().replace('"w96"', '"x96"'))
    monkeypatch.setattr(token_store.StoredTokens, "encode", None)
    sweep(*HELD, "model=base,other", "protocol.window=4,8")


def test_a_disk_without_room_costs_only_the_sharing(tokenised, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100))
    sweep(*HELD, "model=run/*-[48]")
    assert tokenised == 2 * list(range(12))


def log_tokenised_rows():
    real = Encoder.encode

    def encode(self, rows):
        print(*(f"<row {row.index}>" for row in rows), file=sys.stderr)
        return real(self, rows)

    Encoder.encode = encode


def test_each_rank_keeps_its_share_and_a_failure_ends_with_the_table():
    Path("run/checkpoint-12/config.json").unlink()
    here, faults = Path.cwd(), dict.fromkeys(range(2), log_tokenised_rows)
    arguments = f"+data={here}/held.jsonl", f"model={here}/run/*,{here}/base"
    ranks = launch.forked(
        2, "eval-ppl", "-m", *arguments, f"output.dir={here}/curve", faults=faults
    )
    seen = [list(map(int, re.findall(r"<row (\d+)>", rank.stderr))) for rank in ranks]
    assert seen == [list(range(0, 12, 2)), list(range(1, 12, 2))]
    assert [row[-1] for row in table(ranks[0])[3:]] == ["failed", "not run"]
    assert not ranks[1].stdout
    assert command_line("eval-ppl", *HELD, "model=run/checkpoint-8", "output.dir=lone").code == 0
    alone = json.loads(Path("lone/results.json").read_text())["overall"]["loss"]
    assert results()[1]["overall"]["loss"] == pytest.approx(alone, abs=1e-5)


def test_a_submitted_sweep_keeps_its_numbers_and_logs_one_curve():
    Path("run/checkpoint-12").rename("later")
    sweep(*HELD, GLOB)
    shutil.rmtree("run/checkpoint-4")
    arguments = *HELD, "model=./missing,run/*", "logger=tensorboard", "output.dir=curve"
    command = [sys.executable, "-m", "seqtool", "eval-ppl", "-m", "hydra/launcher=submitit_local"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert done.returncode == 2 and "Job #2 failed" in done.stderr, done.stderr
    assert [row[:3] for row in table(done)[1:]] == [
        ["2", "./missing", "failed"],
        ["1", "run/checkpoint-8", "8"],
    ]
    (curve,) = Path("curve/tensorboard").iterdir()
    assert scalars(curve) == [(8, pytest.approx(results()[1]["overall"]["loss"]))]


def test_a_training_sweeps_table_has_the_held_out_figures():
    write_jsonl(Path("pairs.jsonl"), plain.pairs(12))
    settings = ["+data=pairs.jsonl", "model=base", "objective=dpo", "train.valid.dev=pairs.jsonl"]
    outcome = sweep(*settings, "train.steps=2", "train.lr=0.001,0.01", command="train")
    own = json.loads(Path("curve/1/train.json").read_text())["result"]["valid"]["dev"]
    low, high = own["reward_accuracy_ci"]
    # The figures go on in further tables, and the first of them has this one.
    start = re.search(r"^ +reward accuracy *\njob ", outcome.stdout, re.MULTILINE).start()
    first_table = outcome.stdout[start:].split("\n\n")[0]
    rows = table(Outcome(0, first_table, ""))
    assert rows[0] == ["job", "train.lr", "step", "on dev", "95% interval"]
    figures = [f"{own['reward_accuracy']:.1%}", f"{100 * low:.1f} to {high:.1%}"]
    assert rows[2] == ["1", "0.01", "2", *figures]
    assert outcome.stdout.endswith("seqtool compare curve\n")


def test_a_check_that_finds_errors_has_figures_and_names_stay_text():
    name = "[red]x:smile:\x1b[2J.jsonl"
    write_jsonl(Path(name), [{"text": "w3 w4"}, {"text": 5}])
    outcome = sweep(f"+data=held.jsonl,{name}", "model=base", command="collate-check", code=1)
    assert table(outcome)[2][:3] == ["1", name.replace("\x1b", "\\x1b"), "1"]
    assert "\x1b" not in outcome.stdout and "seqtool compare" not in outcome.stdout
