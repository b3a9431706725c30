"""What compare makes of runs whose data is named otherwise, or whose files do not match."""

import json
import random
import shutil

import pytest

from tests import field
from tests.cli import read_jsonl, seqtool, write_jsonl

RECORDS = [
    {"text": f"The number {n} comes after {n - 1}.", "uid": f"u{n}", "key": n, "kind": n % 2}
    for n in range(8)
]


@pytest.fixture(scope="module")
def runs(quick_model, tmp_path_factory):
    """Finished runs, by their data.columns.id. The one named "longer" has one more record."""
    home = tmp_path_factory.mktemp("compare")
    for name in ("null", "uid", "key", "longer"):
        data = write_jsonl(home / "a.jsonl", RECORDS + RECORDS[:1] * (name == "longer"))
        column = "null" if name == "longer" else name
        settings = [f"data.columns.id={column}", "data.group_by=kind", "protocol.window=6"]
        outcome = seqtool(
            "eval-ppl",
            f"model={quick_model}",
            f"+data={data}",
            f"output.dir={home / name}",
            *settings,
        )
        assert outcome.code == 0, outcome.stderr
        # The first release stored no checksums, which would catch every edit below.
        results = json.loads((path := home / name / "results.json").read_text())
        del results["provenance"]["checksum"], results["provenance"]["checksums"]
        path.write_text(json.dumps(results, indent=2))
    return home


def edited(run, folder, **source):
    """A copy of a run with other provenance for its data. None removes a key."""
    path = shutil.copytree(run, folder) / "results.json"
    results = json.loads(path.read_text())
    merged = results["provenance"]["data"]["a"] | source
    results["provenance"]["data"]["a"] = {k: v for k, v in merged.items() if v is not None}
    path.write_text(json.dumps(results))
    return folder


def differences(*folders):
    outcome = seqtool("compare", "--json", *folders)
    assert outcome.code == 0, outcome.stderr
    return [each["loss_difference"] for each in json.loads(outcome.stdout)["comparisons"]]


def refusal(*folders):
    outcome = seqtool("compare", *folders)
    assert outcome.code == 2
    return outcome.stderr


def test_the_same_data_compares_under_any_id(runs):
    assert differences(runs / "uid", runs / "key", runs / "null") == [0, 0]
    assert "other data" in refusal(runs / "uid", runs / "longer")


def test_a_run_with_only_the_first_fingerprint_compares(runs, tmp_path):
    plain, named = (
        edited(runs / name, tmp_path / name, fingerprint_without_id=None)
        for name in ("null", "uid")
    )
    assert differences(plain, runs / "null", runs / "key") == [0, 0]
    assert differences(named, runs / "uid") == [0]
    assert "run the other with that data.columns.id" in refusal(named, runs / "key")


def test_other_documents_under_one_fingerprint_are_refused(runs, tmp_path):
    source = json.loads((runs / "null/results.json").read_text())["provenance"]["data"]["a"]
    grown = edited(runs / "longer", tmp_path / "grown", fingerprint=source["fingerprint"])
    for pair in ((runs / "null", grown), (grown, runs / "null")):
        assert "record 8 of a is missing from one run" in refusal(*pair)


def compared(command, folder, models, *settings):
    """The comparison of runs of two models, and what the console shows of it."""
    for name, model in zip("ab", models, strict=True):
        outcome = seqtool(command, f"model={model}", *settings, f"output.dir={folder / name}")
        assert outcome.code == 0, outcome.stderr
    (comparison,) = json.loads(seqtool("compare", "--json", folder).stdout)["comparisons"]
    return comparison, " ".join(seqtool("compare", folder).stdout.split())


def test_one_vocabulary_that_is_split_otherwise_is_compared_by_bytes(tmp_path):
    models = [field.models() / "base", field.models() / "own-pretokenizer"]
    comparison, shown = compared("eval-ppl", tmp_path, models, f"+data={field.DOCS}")
    assert comparison["metric"] == "bits_per_byte" and comparison["loss_difference"] is None
    assert "different tokens" in shown


def test_the_same_targets_after_other_tokens_are_said_to_be_so(tmp_path):
    models = [field.models() / "base", field.models() / "bos-flag"]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "The", "completion": " end"}] * 2)
    _, shown = compared("eval-ppl", tmp_path / "runs", models, f"+data={data}")
    assert "differ in the tokens before the targets of 2 documents" in shown


def test_items_that_were_scored_on_other_tokens_are_counted(tmp_path):
    models = [field.models() / "base", field.models() / "bos-flag"]
    quiz = field.INPUTS / "quiz.jsonl"
    task = [f"+data={quiz}", "task.prompt=q", "task.choices=c", "task.answer=a"]
    _, shown = compared("eval-tasks", tmp_path, models, *task)
    assert f"differ in the tokens of {len(read_jsonl(quiz))} item" in shown
    same = seqtool(
        "compare", "--json", tmp_path / "a", shutil.copytree(tmp_path / "a", tmp_path / "c")
    )
    assert json.loads(same.stdout)["comparisons"][0]["settings_that_differ"] == []


def test_a_result_that_a_rerun_set_aside_is_compared_only_if_named(runs, tmp_path):
    for name in ("0", "1"):
        shutil.copytree(runs / "null", tmp_path / name)
    aside = shutil.copytree(runs / "uid", tmp_path / "run.old")
    assert differences(tmp_path) == [0]
    assert differences(tmp_path / "0", aside) == [0]


@pytest.mark.parametrize("key", ["nll", "tokens", "bytes", "windows", "group", "targets_hash"])
@pytest.mark.parametrize("value", [None, "x", 3, [[1]], float("nan")])
def test_a_line_with_a_wrong_value_is_refused(runs, tmp_path, key, value):
    path = shutil.copytree(runs / "null", tmp_path / "copy") / "documents.jsonl"
    first, *others = read_jsonl(path)
    write_jsonl(path, [first | {key: value}, *others])
    assert str(path.parent) in refusal(runs / "null", path.parent)


@pytest.mark.parametrize("name", ["documents.jsonl", "results.json"])
def test_a_flipped_bit_gives_the_same_difference_or_a_refusal(runs, tmp_path, name):
    path = shutil.copytree(runs / "null", tmp_path / "copy") / name
    whole, rng, codes = path.read_bytes(), random.Random(0), set()
    for at in rng.sample(range(len(whole)), 150):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(4)]) + whole[at + 1 :])
        outcome = seqtool("compare", "--json", path.parent, runs / "null")
        codes.add(outcome.code)
        for comparison in json.loads(outcome.stdout)["comparisons"] if outcome.code == 0 else ():
            assert comparison["loss_difference"] == pytest.approx(0, abs=1e-7)
            assert list(comparison["datasets"]["a"]["groups"]) == ["0", "1"]
    assert codes == {0, 2}
