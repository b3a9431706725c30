"""What a release stored opens and resumes today, and today's numbers are the release's."""

import json
import re
import sqlite3
from contextlib import closing
from itertools import filterfalse
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file

import seqtool as api
from seqtool.runtime.files import read_json, write_json
from tests.cli import seqtool
from tests.models import fingerprint
from tests.released.surface import RELEASES, read, results, succeed
from tests.scale.launch import succeeds

pytestmark = pytest.mark.usefixtures("in_a_copy")

# The first release kept no checksums, so a test can mark its stored values by changing them.
first_release = pytest.mark.parametrize("release", RELEASES[:1], ids=["v1"], indirect=True)
later_releases = pytest.mark.parametrize(
    "release", RELEASES[1:], ids=lambda folder: folder.name, indirect=True
)

TOLERANCE = 1e-5  # Kinds of CPU round differently.
# These keys say how a run went, and not what it found. Rounding decides the reward_accuracy of
# DPO's first step, where every margin is 0.
CIRCUMSTANCES = re.compile(r"config|provenance|seconds|.*_time|.*_per_second.*|reward_accuracy")


def command(name):
    return read(Path("runs.json"))["finished"][name].split()


def resume(name, ranks=1):
    """Finish a stopped run. This gives its folder, and that of the release's unbroken run."""
    run, folder = read(Path("runs.json"))["stopped"][name], Path("stopped", name)
    arguments = [*command(run), f"output.dir={folder}"]
    if ranks == 1:
        succeed(*arguments)
    else:
        succeeds(ranks, *arguments, "parallel=fsdp")
    return folder, Path("finished", run)


def assert_holds(new, old, place):
    """`new` has all that `old` has, and perhaps more keys."""
    if isinstance(old, dict):
        for key in filterfalse(CIRCUMSTANCES.fullmatch, old):
            assert key in new, place
            # The first release left this empty, where a trained model's count is now looked up.
            if (key, old[key]) != ("train_tokens", None):
                assert_holds(new[key], old[key], f"{place}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), place
        for number, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{place}/{number}")
    elif isinstance(old, float):
        # A perplexity is an exponential, so it is held to the tolerance as a ratio.
        assert new == pytest.approx(old, abs=TOLERANCE, rel=TOLERANCE * (abs(old) > 10)), place
    else:
        assert new == old, place


def assert_same_run(new, old):
    assert results(old)
    for file in results(old):
        assert_holds(read(new / file.name), read(file), file.name)
    for pattern, load in [("model/*.safetensors", load_file), ("features/*/*", torch.load)]:
        for file in old.glob(pattern):
            found, expected = load(new / file.relative_to(old)), load(file)
            found = {key: found[key] for key in expected}
            torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


def lower_saved_scores(journal):
    """Take 1 from each saved example's first log-prob, which marks it, and count the examples."""

    def lowered(value):
        return (np.frombuffer(value, "<f4", 1) - 1).tobytes() + value[4:]

    with closing(sqlite3.connect(journal)) as database, database:
        database.create_function("lowered", 1, lowered)
        count = database.execute("UPDATE scores SET value = lowered(value)").rowcount
    assert count > 0
    return count


def total_logprob(run):
    if (run / "documents.jsonl").exists():
        return -sum(line["nll"] for line in read(run / "documents.jsonl"))
    if (run / "run.json").exists():
        summary = read(run / "run.json")["summary"]
        return summary["mean_logprob"] * summary["scores"]
    return np.load(run / "reference.npy").sum()


@pytest.mark.parametrize("name", ["eval", "eval-tuned", "score", "features", "sft", "dpo", "lora"])
def test_scores_losses_and_weights_are_the_releases(today, name):
    assert_same_run(today / "finished" / name, Path("finished", name))


@pytest.mark.parametrize("name", ["score", "sft", "dpo"])
def test_they_are_the_releases_on_two_ranks_too(name):
    succeeds(2, *command(name), "output.dir=two")
    assert_same_run(Path("two"), Path("finished", name))


def test_the_scorer_gives_the_releases_lines_and_figures():
    scorer = api.Scorer.from_pretrained("model", device="cpu")
    lines = scorer.score(read(Path("pairs.jsonl")), append_eos=True)
    assert_holds(list(lines), read(Path("finished/reference/scores.jsonl")), "score")
    figures = scorer.perplexity(read(Path("texts.jsonl")), window=8, stride=4)
    assert_holds(figures, read(Path("finished/eval/results.json"))["overall"], "perplexity")


@pytest.mark.parametrize("name", ["eval", "score", "dpo"])
def test_a_finished_run_is_shown_and_not_run_again(release, name):
    folder = Path("finished", name)
    files = [path for path in folder.rglob("*") if path.is_file()]
    times = [file.stat().st_mtime_ns for file in files]
    assert str(folder) in succeed(*command(name), f"output.dir={folder}")
    assert [file.stat().st_mtime_ns for file in files] == times
    assert all(file.read_bytes() == (release / file).read_bytes() for file in files)


def test_a_stored_run_compares_with_todays_without_a_warning(today):
    assert "differ in" not in succeed("compare", "finished/eval", today / "finished/eval")
    assert "model.tokenizer" not in succeed("compare", "finished/sft", today / "finished/sft")


@first_release
def test_a_checkpoint_resumes_on_tokens_that_were_corrected_since():
    record, reference = Path("stopped/dpo/train.json"), Path("stopped/dpo/reference.npy")
    tokens = read(record)["provenance"]["tokens_fingerprint"]
    record.write_text(record.read_text().replace(tokens, "0" * len(tokens)))
    np.save(reference, np.load(reference) - [1, 0])
    outcome = seqtool(*command("dpo"), "output.dir=stopped/dpo")
    assert "goes on with today's tokens" in outcome.stderr and "Resumed" in outcome.stderr
    assert_same_run(Path("stopped/dpo"), Path("finished/dpo"))


def test_stored_results_compare_with_each_other_and_with_todays(today):
    runs = ["finished/eval", "finished/eval-tuned", today / "finished/eval"]
    tuned, same = json.loads(succeed("compare", *runs, "--json"))["comparisons"]
    before, after = (read(Path(run, "results.json"))["overall"]["loss"] for run in runs[:2])
    assert abs(after - before) > 10 * TOLERANCE
    assert tuned["loss_difference"] == pytest.approx(after - before)
    assert same["loss_difference"] == pytest.approx(0, abs=TOLERANCE)


def test_a_stored_adapter_loads():
    succeed(*command("eval-tuned"), "output.dir=again")
    assert_same_run(Path("again"), Path("finished/eval-tuned"))
    trained = read(Path("finished/lora/train.json"))["result"]["tokens"]
    assert read(Path("again/results.json"))["datasets"]["texts"]["train_tokens"] == trained


def test_stored_scores_serve_as_dpos_reference():
    scores = "objective.reference_scores=finished/reference"
    succeed(*command("dpo"), scores, "output.dir=again")
    assert_same_run(Path("again"), Path("finished/dpo"))


def test_stored_features_load_and_pass_the_check():
    files = sorted(Path("finished/features").rglob("*.ckpt"))
    batch = api.PaddedCollator()([api.load_features(file) for file in files])
    for row, stored in enumerate(map(torch.load, files)):
        length = len(stored["input_ids"])
        assert torch.equal(batch["input_ids"][row, :length], stored["input_ids"])
        assert torch.equal(batch["loss_mask"][row, : length - 1], stored["loss_mask"][:-1])
        assert torch.equal(batch["hidden_state"][row, :length], stored["aux_hidden_state"][0])
        assert torch.equal(batch["target"][row, :length], stored["hidden_state"][0])
    succeed("collate-check", "model=deep", "+data=finished/features/features", "collator=padded")


@pytest.mark.parametrize("name", ["eval", "score", "dpo-reference"])
def test_a_run_stopped_while_scoring_ends_as_the_unbroken_one(name):
    assert_same_run(*resume(name))


@later_releases
@pytest.mark.parametrize("name", ["eval", "score", "tasks"])
def test_saved_scores_with_checksums_are_used(name):
    outcome = seqtool(*command(name), f"output.dir=stopped/{name}")
    assert re.search(r"Resumed: [1-9]\d* tokens were already scored", outcome.stderr)
    assert_same_run(Path("stopped", name), Path("finished", name))


@first_release
@pytest.mark.parametrize("name", ["eval", "score", "dpo-reference"])
def test_every_saved_score_is_used(name):
    count = lower_saved_scores(*Path("stopped", name).glob("progress-*.sqlite"))
    resumed, unbroken = map(total_logprob, resume(name))
    assert unbroken - resumed == pytest.approx(count, abs=0.01)


@pytest.mark.parametrize(("name", "ranks"), [("dpo", 1), ("lora", 1), ("sft-fsdp", 1), ("lora", 2)])
def test_a_checkpoint_resumes_and_ends_as_the_unbroken_run(name, ranks):
    logged = read(Path("stopped", name, "metrics.jsonl"))
    resumed, unbroken = resume(name, ranks)
    assert_same_run(resumed, unbroken)
    # A step that was taken again would have taken another time.
    times = [line["seconds"] for line in read(resumed / "metrics.jsonl")]
    assert logged and times[: len(logged)] == [line["seconds"] for line in logged]


@first_release
def test_dpos_saved_reference_is_used():
    file, done = Path("stopped/dpo/reference.npy"), len(read(Path("stopped/dpo/metrics.jsonl")))
    np.save(file, np.load(file) - [1, 0])
    resumed, unbroken = (read(run / "metrics.jsonl")[done] for run in resume("dpo"))
    assert resumed["chosen_reward"] - unbroken["chosen_reward"] == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "change"), [("score", "score.temperature=2"), ("dpo", "objective.beta=0.5")]
)
def test_stopped_work_is_not_replaced_by_another_run(name, change):
    outcome = seqtool(*command(name), change, f"output.dir=stopped/{name}")
    assert outcome.code == 2 and change.split("=")[0] in outcome.stderr


@later_releases
@pytest.mark.parametrize(
    "name", ["tasks", "eval-step", "eval-best", "eval-lora-step", "eval-export"]
)
def test_stored_checkpoints_and_exports_give_the_releases_figures(name):
    succeed(*command(name), "output.dir=again")
    assert_same_run(Path("again"), Path("finished", name))


@later_releases
def test_tables_and_clean_files_are_the_releases(today):
    for file in ["csv/scores.csv", "parquet/scores.parquet"]:
        load = pyarrow.csv.read_csv if file.endswith("csv") else pyarrow.parquet.read_table
        new, old = (load(root / "finished" / file).to_pylist() for root in (today, Path()))
        assert_holds(new, old, file)
    clean = Path("finished/clean/clean.jsonl")
    assert (today / clean).read_bytes() == clean.read_bytes()


@later_releases
@pytest.mark.parametrize("name", ["tasks", "csv", "parquet", "kept", "kept-lora"])
def test_a_repeated_command_leaves_its_stored_files_as_they_are(release, name):
    succeed(*command(name), f"output.dir=finished/{name}")
    for file in filter(Path.is_file, (release / "finished" / name).rglob("*")):
        assert file.relative_to(release).read_bytes() == file.read_bytes(), file


@later_releases
@pytest.mark.parametrize("name", ["kept", "kept-lora"])
def test_a_stored_run_extends_to_the_longer_run(name):
    longer = [*command(name), "train.steps=6"]
    longer.remove("train.steps=4")
    succeed(*longer, f"output.dir=finished/{name}")
    succeed(*longer, "output.dir=whole")
    extended, whole = (read(Path(run, "metrics.jsonl")) for run in (f"finished/{name}", "whole"))
    for line in whole[:4]:  # The release logged these steps, and no change from step 0.
        for key in [key for key in line if "/change/" in key]:
            del line[key]
    assert_holds(extended, whole, "metrics")
    steps = sorted(path.name for path in Path("finished", name, "checkpoints").iterdir())
    assert steps == ["step-000002", "step-000004", "step-000006"]


def ask_for_bos(*records):
    """The releases passed over this flag, so it would have changed only the model's hash."""
    settings = Path("model/tokenizer_config.json")
    settings.write_text(json.dumps(read(settings) | {"add_bos_token": True}))
    for record in map(Path, records):
        stored = read_json(record)
        stored["provenance"]["settings"]["model"] = fingerprint("model")
        write_json(record, stored)


@later_releases
def test_scores_without_the_bos_that_was_asked_for_are_computed_again():
    ask_for_bos("finished/csv/run.json")
    outcome = seqtool(*command("csv"), "output.dir=finished/csv")
    assert outcome.code == 0 and "another rule for BOS" in outcome.stderr
    assert Path("finished/csv/run.old/scores.csv").is_file()


@later_releases
def test_training_without_the_bos_that_was_asked_for_resumes_with_it():
    ask_for_bos("stopped/dpo/train.json")
    outcome = seqtool(*command("dpo"), "output.dir=stopped/dpo")
    assert outcome.code == 0 and "goes on with today's tokens" in outcome.stderr
    assert "Resumed after step" in outcome.stderr


@later_releases
@pytest.mark.parametrize("has_other_tokens", [True, False])
def test_reference_scores_may_be_made_again_only_for_corrected_tokens(has_other_tokens):
    record = Path("stopped/dpo/train.json")
    stored = read_json(record)
    stored["config"]["objective"]["reference_scores"] = "finished/reference"
    stored["provenance"]["settings"]["objective.reference_scores"] = "0" * 16
    if has_other_tokens:
        stored["provenance"]["tokens_fingerprint"] = "0" * 16
    write_json(record, stored)
    scores = "objective.reference_scores=finished/reference"
    outcome = seqtool(*command("dpo"), scores, "output.dir=stopped/dpo")
    if has_other_tokens:
        assert "goes on with today's tokens" in outcome.stderr
        assert_same_run(Path("stopped/dpo"), Path("finished/dpo"))
    else:
        assert outcome.code == 2 and "objective.reference_scores: was 0000" in outcome.stderr


@later_releases
def test_scores_without_the_template_beside_their_adapter_are_computed_again():
    adapter = "finished/lora/model"
    named = [*command("eval"), f"model.adapter={adapter}"]
    record = Path("finished/eval-tuned/results.json")
    template = Path(adapter, "chat_template.jinja")
    template.write_text(template.read_text() + " w5")
    outcome = seqtool(*named, f"output.dir={record.parent}")
    assert outcome.code == 0 and "another chat_template" in outcome.stderr, outcome.stderr
    assert Path(record.parent, "run.old/results.json").is_file()
