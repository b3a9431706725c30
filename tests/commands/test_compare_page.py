"""compare's page, and compare on training runs."""

import errno
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from seqtool.runs import outputs
from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.report.pages.browser import MARKUP, Page, in_chromium
from tests.training import plain

RELEASED = Path(__file__).parents[1] / "released/v1/finished"
TASK = ["task.prompt=q", "task.choices=options", "task.answer=answer", "task.answer_is=index"]


def succeed(*arguments):
    outcome = seqtool(*arguments)
    assert outcome.code == 0, outcome.stderr
    return outcome


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Three training runs, and evaluations of the first two's models."""
    home = tmp_path_factory.mktemp("page")
    model, pairs = plain.save_model(home / "model"), plain.pairs(18)
    data, held = write_jsonl(home / "p.jsonl", pairs[:8]), write_jsonl(home / "h.jsonl", pairs[8:])
    shared = [f"model={model}", f"+data={data}", f"+train.valid.held={held}", "train.steps=4"]
    shared += ["train.batch_size=2", "train.valid_every=2"]
    for job, own in enumerate(["train.lr=0.001", "train.lr=0.3", "objective=dpo"]):
        folder = home / ("dpo" if job == 2 else f"train/{job}")
        succeed("train", *shared, own, f"output.dir={folder}")
    texts = [{"text": p["prompt"], "kind": [MARKUP, "b"][n % 2]} for n, p in enumerate(pairs)]
    quiz = [{"q": p["prompt"], "options": ["w9", "w10"], "answer": 1} for p in pairs]
    texts, quiz = write_jsonl(home / "texts.jsonl", texts), write_jsonl(home / "quiz.jsonl", quiz)
    for job in (0, 1):
        given = f"model={home}/train/{job}/model"
        for command, folder, *more in (
            ("eval-ppl", "ppl", f"+data={texts}", "data.group_by=kind"),
            ("eval-ppl", "other", f"+data.sets.h={held}", f"+data.sets.p={data}"),
            ("eval-tasks", "tasks", f"+data={quiz}", *TASK),
            ("score-logprobs", "scores", f"+data={held}"),
        ):
            succeed(command, given, *more, f"output.dir={home}/{folder}/{job}")
    return home


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    content["provenance"]["checksum"] = None
    path.write_text(json.dumps(content))


def sweep(source, folder, *places, logged=None):
    """Copies of a sweep's two jobs in turn, as made from checkpoints at each (run, step)."""
    for job, place in enumerate(places):
        (record,) = shutil.copytree(source / str(job % 2), folder / str(job)).glob("*.json")

        def change(content, place=place, job=job):
            training = place and {"run": place[0], "step": place[1], "epoch": None, "tokens": None}
            content["provenance"]["model"] |= {"training": training, "path": f"model-{job}"}
            content["config"]["logger"]["step"] = logged and logged[job]

        edit(record, change)
    return folder


def charts(path):
    """Each chart's title, its lines' names, and what their dots say."""
    found = {}
    chart = r"<h3>([^<]*)</h3>((?:(?!<h3>).)*?)</figure>"
    for title, body in re.findall(chart, path.read_text(), re.DOTALL):
        lines = re.findall(r'<g class="series".*?</g>', body)
        texts = [[Page(t).text for t in re.findall("<title>(.*?)</title>", g)] for g in lines]
        found.setdefault(Page(title).text, {name: dots for name, *dots in texts})
    return found


def dot(step, result, key, style=".5g"):
    low, high = result[f"{key}_ci"]
    return f"{step}: {result[key]:{style}} ({low:{style}} to {high:{style}})"


def stored(folder, *keys):
    content = json.loads(max(folder.glob("*.json")).read_text())
    for key in keys:
        content = content[key]
    return content


def test_two_sweeps_over_checkpoints_make_one_page_of_curves(home, tmp_path):
    folders = [sweep(home / n, tmp_path / n, ("r", 30), ("r", 10)) for n in ("ppl", "tasks")]
    assert f"The page is {tmp_path}/compare.html" in succeed("compare", *folders).stdout
    found = charts(tmp_path / "compare.html")
    late, early = (stored(folders[0] / job, "datasets", "texts") for job in "01")
    assert found["Loss"] == {"r": [dot(10, early, "loss"), dot(30, late, "loss")]}
    assert found["Loss by kind"]["b"][1] == dot(30, late["groups"]["b"], "loss")
    assert found["acc"]["r"][0] == dot(10, stored(folders[1] / "1", "tasks", "quiz"), "acc", ".1%")
    by_loss, by_acc = json.loads(succeed("compare", *folders, "--json").stdout)["comparisons"]
    change = found["Paired change in loss from A (step 30)"]["r"]
    assert change == [dot(10, by_loss, "loss_difference"), "30: 0 (0 to 0)"]
    assert by_acc["baseline"] == str(folders[1] / "0")

    page = in_chromium(tmp_path / "compare.html")
    assert page.faults == [] and not {"script", "img"} & {tag for tag, _ in page.tags}
    assert MARKUP in page.text and "chance" in page.text


def test_each_training_run_is_a_line_and_a_model_without_steps_is_a_level(home, tmp_path):
    places = [("r-00aa", 1), ("r-00bb", 1), ("r-00aa", 2), ("r-00bb", 3), ("s-00cc", 4)]
    sweep(home / "ppl", tmp_path, None, *places)
    succeed("compare", tmp_path)
    found = charts(tmp_path / "compare.html")
    for title in ("Loss", "Loss by kind: b"):
        steps = {name: [each[0] for each in dots] for name, dots in found[title].items()}
        assert steps == {"r-00aa": ["1", "2"], "r-00bb": ["1", "3"], "s": ["4"]}
    assert "</svg>A: model-0</span>" in (tmp_path / "compare.html").read_text()


def test_a_step_that_beats_the_first_is_still_tested_against_the_best(home, tmp_path):
    runs = [home / "ppl/0", home / "ppl/1", tmp_path / "base"]
    data = [f"+data={home}/texts.jsonl", "data.group_by=kind"]
    succeed("eval-ppl", f"model={home}/model", *data, f"output.dir={runs[2]}")
    best, middle, worst = sorted(runs, key=lambda run: stored(run, "overall", "loss"))
    for step, run in ((10, worst), (20, best), (30, middle)):
        record = shutil.copytree(run, tmp_path / f"curve/{step}") / "results.json"
        place = {"training": {"run": "r", "step": step}}
        edit(record, lambda content, place=place: content["provenance"]["model"].update(place))
    (paired,) = json.loads(succeed("compare", best, middle, "--json", "--no-page").stdout)[
        "comparisons"
    ]
    low, high = paired["loss_difference_ci"]

    text = succeed("compare", tmp_path / "curve").stdout
    assert "texts: the best is step 20 (B)" in text and "better" not in text
    (row,) = re.findall(r"^C +30 .*", text, re.MULTILINE)
    assert f"{paired['loss_difference']:+.4f}" in row and f"{low:+.4f} to {high:+.4f}" in row
    assert row.endswith("worse" if low > 0 else "unclear")
    (dots,) = charts(tmp_path / "curve/compare.html")[
        "Paired change in loss from the best step (20)"
    ].values()
    assert dots[1:] == ["20: 0 (0 to 0)", dot(30, paired, "loss_difference")]


def test_each_curve_has_a_best_step_and_the_base_model_meets_the_best_of_all(home, tmp_path):
    sweep(home / "ppl", tmp_path, ("r", 1), ("r", 2), ("s", 3), ("s", 4), None)
    best_job = min((0, 1), key=lambda job: stored(home / f"ppl/{job}", "overall", "loss"))
    text = succeed("compare", tmp_path).stdout
    assert f"the best of r is step {1 + best_job}" in text
    assert f"the best of s is step {3 + best_job}" in text
    finalists = text.partition(f"the best of all the curves is step {1 + best_job}")[2]
    steps = re.findall(r"^[A-E] +(\S+) ", finalists, re.MULTILINE)
    assert steps == ["–", str(1 + best_job), str(3 + best_job)]


def test_a_logged_step_comes_before_the_checkpoints_own(home, tmp_path):
    sweep(home / "ppl", tmp_path, (None, 1), None, logged=[7, 0])
    succeed("compare", tmp_path)
    (dots,) = charts(tmp_path / "compare.html")["Loss"].values()
    assert [each[0] for each in dots] == ["0", "7"]


def test_checkpoints_in_another_precision_are_another_line(home, tmp_path):
    sweep(home / "ppl", tmp_path, ("r", 1), ("r", 2), ("r", 1))
    edit(tmp_path / "2/results.json", lambda c: c["provenance"].update(precision="bf16"))
    succeed("compare", tmp_path)
    lines = charts(tmp_path / "compare.html")["Loss"]
    assert {n: len(d) for n, d in lines.items()} == {"r, precision=fp32": 2, "r, precision=bf16": 1}


def test_other_tokens_make_a_curve_of_bits_per_byte(home, tmp_path):
    other = sweep(home / "ppl", tmp_path, ("r", 1), ("r", 2)) / "1"
    lines = read_jsonl(other / "documents.jsonl")
    write_jsonl(other / "documents.jsonl", [line | {"targets_hash": "x"} for line in lines])

    def retokenise(content):
        content["provenance"]["model"]["tokenizer_fingerprint"] = "other"
        content["provenance"]["checksums"] = {}

    edit(other / "results.json", retokenise)
    succeed("compare", tmp_path)
    found = charts(tmp_path / "compare.html")
    assert "Bits per byte" in found and "Loss" not in found


def test_sweeps_on_other_data_share_a_page_only_as_curves(home, tmp_path):
    assert "other data" in seqtool("compare", home / "ppl", home / "other").stderr
    for name in ("ppl", "other", "scores"):
        sweep(home / name, tmp_path / name, ("r", 1), ("r", 2))
    succeed("compare", *(tmp_path / name for name in ("ppl", "other", "scores")))
    page = tmp_path / "compare.html"
    assert re.findall(r"<h2.*?>(\w+)", page.read_text()) == [
        "texts",
        "Overview",
        "h",
        "p",
        "All",
        "h",
    ]
    second = dot(2, stored(tmp_path / "other/1", "datasets", "p"), "loss")
    assert charts(page)["Loss by data set"]["p"][1] == second
    wins = dot(2, stored(tmp_path / "scores/1", "datasets", "h"), "chosen_win_rate", ".1%")
    assert charts(page)["Chosen wins"]["r"][1] == wins


def test_without_steps_the_page_has_paired_differences(home, tmp_path):
    folders, page = [home / "ppl", home / "tasks", home / "scores"], tmp_path / "new/page.html"
    found = json.loads(succeed("compare", *folders, "--json", "--page", page).stdout)
    assert found["page"] == str(page)
    shown, group = in_chromium(page), found["comparisons"][0]["datasets"]["texts"]["groups"]["b"]
    assert dot("", group, "loss_difference")[2:] in shown.text
    assert "Loss by group, B minus A" in shown.text and "acc, minus C's" in shown.text
    assert shown.faults == [] and not {"polyline", "img"} & {tag for tag, _ in shown.tags}


def test_only_compares_own_page_is_replaced(home, tmp_path):
    folder = shutil.copytree(home / "ppl", tmp_path / "ppl")
    succeed("compare", folder, "--no-page")
    page = folder / "compare.html"
    assert not page.exists()
    succeed("compare", folder)
    succeed("compare", folder / "1", folder / "0")
    assert f"A{folder / '1'} " in Page(page.read_text()).text
    page.write_text("mine")
    outcome = succeed("compare", folder)
    assert "not a page of compare's" in outcome.stderr and "B - A" in outcome.stdout
    assert "The page is" not in outcome.stdout and page.read_text() == "mine"
    before = (report := folder / "0/report.html").read_bytes()
    assert seqtool("compare", folder, "--page", report).code == 2 and report.read_bytes() == before


def test_a_folder_that_cannot_be_written_costs_only_the_page(home, monkeypatch):
    def refuse(*_):  # permissions do not bind root, who runs the tests in a container
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(outputs, "atomic_write", refuse)
    outcome = succeed("compare", home / "ppl", "--json")
    assert "Read-only" in outcome.stderr and json.loads(outcome.stdout)["page"] is None
    assert seqtool("compare", home / "ppl", "--page", home / "asked.html").code == 2


def training(*folders):
    return json.loads(succeed("compare", *folders, "--json", "--no-page").stdout)["training"]


def test_a_train_sweep_gives_its_settings_and_held_out_figures(home):
    found = training(home / "train")
    assert found["settings_that_differ"] == {"train.lr": [0.001, 0.3]}
    (loss,) = found["held_out"]
    assert loss["unlike"] == found["training_loss_unlike"] == []
    for job, own in enumerate(loss["runs"]):
        run = home / f"train/{job}"
        lines = [stored(run, "initial"), *read_jsonl(run / "metrics.jsonl")[1::2]]
        losses = [line["valid/held/loss"] for line in lines]
        assert [own[key]["value"] for key in ("before", "final", "best")] == [
            losses[0],
            losses[2],
            min(losses),
        ]
        assert own["best"]["step"] == 2 * losses.index(min(losses))
    text = succeed("compare", home / "train").stdout
    assert "chosen side's loss on held" in text and "not a paired test" in text
    assert list(charts(home / "train/compare.html")["Loss of each training batch"]) == [
        "A: train.lr=0.001",
        "B: train.lr=0.3",
    ]


def test_losses_that_measure_other_things_say_so(home, tmp_path):
    assert training(home / "train/0", home / "dpo")["training_loss_unlike"] == ["objective"]
    other = shutil.copytree(home / "dpo", tmp_path / "dpo")

    def unlike(change):
        edit(other / "train.json", change)
        return {
            each["figure"]: each["unlike"] for each in training(home / "dpo", other)["held_out"]
        }

    found = unlike(lambda c: c["provenance"]["settings"].update({"objective.beta": 0.5}))
    assert found["objective_loss"] == found["reward_margin"] == ["objective.beta"]
    assert found["loss"] == found["reward_accuracy"] == [] and "bits_per_byte" not in found
    found = unlike(lambda c: c["provenance"]["model"].update(tokenizer_fingerprint="other"))
    assert (found["loss"], found["bits_per_byte"]) == (["tokenizer"], [])
    found = unlike(lambda c: c["config"]["train"]["valid"].update(held="other.jsonl"))
    assert found["bits_per_byte"] == ["held-out data"]

    edit(other / "train.json", lambda c: c["provenance"]["model"].update(path=MARKUP))
    folders = [home / "dpo", other, RELEASED / "sft", home / "ppl"]
    warning = "Not like for like: these differ in held-out data, tokenizer."
    assert warning in succeed("compare", *folders, "--page", tmp_path).stdout
    page = in_chromium(tmp_path / "compare.html")
    assert warning in page.text and MARKUP in page.text and "minus D's" in page.text
    assert page.faults == [] and not {"script", "img"} & {tag for tag, _ in page.tags}


def test_other_training_data_is_described_in_words(home, tmp_path):
    for job, digit in enumerate("ab"):
        record = shutil.copytree(home / "train/0", tmp_path / str(job)) / "train.json"

        def two_sets(content, job=job, digit=digit):
            (data,) = content["provenance"]["data"].values()
            settings = data["settings"] | {"data.columns": {"text": "body"} if job else {}}
            second = {"path": "more.jsonl", "fingerprint": digit * 16, "settings": settings}
            content["provenance"]["data"] = {"p": data | {"path": "p.jsonl"}, "more": data | second}

        edit(record, two_sets)
    text = succeed("compare", tmp_path).stdout
    assert "The content of p.jsonl, more.jsonl changed between the runs." in text
    assert re.search(r"data.columns +none +none, text=body", text)
    legend = list(charts(tmp_path / "compare.html")["Loss of each training batch"])
    assert legend[1] == "B: data=p.jsonl, more.jsonl, version 2, data.columns=none, text=body"
    assert not re.search(r"[0-9a-f]{16}|[\[{]", text + " ".join(legend))


def test_another_tokenizer_is_a_version_and_not_a_hash(home, tmp_path):
    other = shutil.copytree(home / "train/0", tmp_path / "other")
    hashes = {"tokenizer_fingerprint": f"{'a' * 16}-{'b' * 16}"}
    edit(other / "train.json", lambda content: content["provenance"]["model"].update(hashes))
    text = succeed("compare", home / "train/0", other, "--no-page").stdout
    assert re.search(r"model.tokenizer +version 1 +version 2", text)


def test_dpo_before_training_is_ties_and_has_a_line_at_chance(home, tmp_path):
    text = succeed("compare", home / "dpo", "--page", tmp_path).stdout
    assert re.search(r"reward accuracy on held.*\n.*\nA +all tied ", text)
    (dots,) = charts(tmp_path / "compare.html")["Reward accuracy on held"].values()
    assert [label[0] for label in dots] == ["2", "4"]
    assert "</svg>chance</span>" in (tmp_path / "compare.html").read_text()


def test_the_first_releases_training_runs_compare_without_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "seqtool", "compare", "--page", tmp_path]
    runs = [RELEASED / name for name in ("sft", "lora", "dpo")]
    done = subprocess.run([*command, *runs], capture_output=True, text=True, check=True)
    assert re.search(r"objective +sft +sft +dpo", done.stdout) and " torch\n" not in done.stderr
    loss = stored(RELEASED / "lora", "result", "valid_loss", "dev")
    assert re.search(rf"loss on dev.*\n.*\nB +– +{loss:.4f}", done.stdout)
    assert "Nothing was held out in A, C" in done.stdout
    assert "these differ in objective" in (tmp_path / "compare.html").read_text()


def test_evaluations_inside_a_training_run_are_taken_unless_asked(home, tmp_path):
    run = shutil.copytree(home / "train/0", tmp_path / "run")
    shutil.copytree(home / "ppl", run / "evals")
    outcome = succeed("compare", run)
    assert "B - A" in outcome.stdout and "--train" in outcome.stderr
    assert len(training(run, "--train")["runs"]) == 1
    assert len(training(run, home / "dpo")["runs"]) == 2


def test_an_unfinished_or_damaged_training_run_is_named(home, tmp_path):
    folder = shutil.copytree(home / "train", tmp_path / "train")
    edit(folder / "1/train.json", lambda content: content.pop("result"))
    assert f"{folder / '1'} has no results" in succeed("compare", folder).stderr
    assert "has not finished" in seqtool("compare", folder / "1").stderr
    first, *others = read_jsonl(metrics := folder / "0/metrics.jsonl")
    for lines, problem in (
        ([first | {"loss": 1.0}, *others], "does not match its checksum"),
        ([first, *others[1:]], "line 2 is damaged"),
    ):
        write_jsonl(metrics, lines)
        outcome = seqtool("compare", folder)
        assert outcome.code == 2 and str(metrics) in outcome.stderr and problem in outcome.stderr
