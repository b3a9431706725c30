"""compare on files that the real lm-eval wrote, as they are and as users keep or damage them."""

import json
import shutil

import numpy as np
import pytest

from tests.cli import read_jsonl, seqtool, write_jsonl
from tests.lm_eval_files import RUNS
from tests.report.markdown import parsed

LATER = "2099-01-01T00-00-00"  # A date on a whole second has no fraction.


@pytest.fixture
def runs(tmp_path):
    """The folders of distilgpt2's run and of gpt2's."""
    return sorted(shutil.copytree(RUNS, tmp_path / "runs").iterdir())


def results_path(folder):
    return min(folder.glob("results_*.json"))


def samples_path(folder, task):
    return min(folder.glob(f"samples_{task}_2*.jsonl"))


def edit_results(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_samples(folder, task, change):
    lines = read_jsonl(samples_path(folder, task))
    change(lines)
    write_jsonl(samples_path(folder, task), lines)


def keep_tasks(path, *names):
    def change(content):
        content["configs"] = {name: content["configs"][name] for name in names}
        content["group_subtasks"] = {}

    edit_results(path, change)


def copy_later(source, folder, stem="results", later=LATER):
    """Put a run's files in `folder` under a later date, and return the results file."""
    date = results_path(source).stem.removeprefix("results_")
    for path in list(source.glob(f"*{date}*")):
        name = path.name.replace(date, later).replace("results", stem)
        shutil.copy(path, folder / name)
    return folder / f"{stem}_{later}.json"


def succeed(*arguments):
    outcome = seqtool("compare", *arguments)
    assert outcome.code == 0, outcome.stderr
    return outcome


def as_json(*paths):
    return json.loads(succeed(*paths, "--json", "--no-page").stdout)


def compared(*paths):
    (comparison,) = as_json(*paths)["comparisons"]
    return comparison


def refusal(*paths):
    outcome = seqtool("compare", *paths)
    assert outcome.code == 2
    return outcome.stderr


def stored_figures(folder):
    figures = {}
    for name, result in json.loads(results_path(folder).read_text())["results"].items():
        for key, value in result.items():
            if "," in key and "_stderr" not in key:
                figures[name, key.removesuffix(",none")] = value
    return figures


def test_every_figure_is_lm_evals_own_and_only_means_are_paired(runs):
    comparison = compared(runs[0].parent)
    results = comparison["tasks"] | comparison["groups"]
    before, after = map(stored_figures, runs)
    assert {("answers", "exact_match,word"), ("quiz", "acc_norm")} <= before.keys()
    for name, key in before:
        expected = [before[name, key], after[name, key]]
        if name == "texts":
            unpaired = results[name]["unpaired"][key]
            assert [unpaired["baseline"], unpaired["value"]] == expected
            assert key not in results[name]
        else:
            assert [results[name][f"{key}_baseline"], results[name][key]] == pytest.approx(expected)
            assert results[name][f"{key}_difference"] == pytest.approx(expected[1] - expected[0])
    assert comparison["settings_that_differ"] == comparison["left_out"] == []


def test_documents_are_paired_by_their_ids_in_any_order(runs):
    def values(task, key, folder):
        lines = read_jsonl(samples_path(folder, task))
        return np.array([line[key] for line in lines if line["filter"] in ("none", "whole")])

    changes = values("belief", "gold_probability", runs[1])
    changes -= values("belief", "gold_probability", runs[0])
    margin = 2.262157 * changes.std(ddof=1) / 10**0.5  # Student's, on 9 degrees of freedom
    flips = values("answers", "exact_match", runs[1]) - values("answers", "exact_match", runs[0])
    for task in ("belief", "answers"):
        edit_samples(runs[1], task, list.reverse)

    tasks = compared(*runs)["tasks"]
    ends = [changes.mean() - margin, changes.mean() + margin]
    assert tasks["belief"]["gold_probability_difference_ci"] == pytest.approx(ends, abs=1e-5)
    counts = [tasks["answers"][f"exact_match,whole_{count}"] for count in ("gained", "lost")]
    assert counts == [(flips > 0).sum(), (flips < 0).sum()] != [0, 0]


def test_the_terminal_and_the_page_name_what_is_not_paired(runs):
    shown = " ".join(succeed(*runs).stdout.split())
    assert "A ran answers with 2 shots and a limit of 10." in shown
    for text in (shown, (runs[0].parent / "compare.html").read_text()):
        assert "word_perplexity" in text and "not a mean" in text
        assert "exact_match,word" in text


def test_a_median_that_equals_the_mean_is_not_paired(runs):
    def change(content):
        content["configs"]["answers"]["metric_list"][0]["aggregation"] = "median"

    edit_results(results_path(runs[1]), change)
    assert len(compared(*runs)["tasks"]["answers"]["unpaired"]) == 2


@pytest.mark.parametrize(
    ("higher", "verdict"), [(True, "better"), (False, "worse"), (None, "higher")]
)
def test_lm_eval_says_which_way_is_better(runs, higher, verdict):
    def shift(lines):
        for line in lines:
            line["gold_probability"] += 5

    def raise_mean(content):
        content["results"]["belief"]["gold_probability,none"] += 5

    edit_samples(runs[1], "belief", shift)
    edit_results(results_path(runs[1]), raise_mean)
    directions = {"belief": {"gold_probability": higher}}
    for run in runs:
        edit_results(results_path(run), lambda content: content.update(higher_is_better=directions))
    tables = parsed(succeed(*runs, "--markdown").stdout).tables
    assert [table[1][-1] for table in tables if table[0][0] == "gold_probability"] == [verdict]


def test_a_group_of_groups_has_its_tasks_direction(runs):
    def nest(content):
        """As for MMLU, lm-eval then gives the outer group its means, and no direction."""
        content["group_subtasks"]["all"] = ["quiz"]
        content["results"]["all"] = content["results"]["quiz"]

    def answer_rightly(lines):
        for line in lines:
            line["acc"] = 1.0

    def raise_means(content):
        for name in ("quiz", "quiz_short", "quiz_long"):
            content["results"][name]["acc,none"] = 1.0

    for task in ("quiz_short", "quiz_long"):
        edit_samples(runs[1], task, answer_rightly)
    edit_results(results_path(runs[1]), raise_means)
    for run in runs:
        edit_results(results_path(run), nest)
    for order, verdict in ((runs, "better"), (runs[::-1], "worse")):
        row = parsed(succeed(*order, "--markdown").stdout).tables[1][1]
        assert (row[0], row[-1]) == ("all", verdict)


def test_numpy_values_that_an_earlier_lm_eval_wrote_as_text_are_numbers(runs):
    def as_text(task, key, kind):
        def change(lines):
            for line in lines:
                line[key] = str(kind(line[key]))

        edit_samples(runs[1], task, change)

    expected = compared(*runs)
    as_text("answers", "exact_match", bool)
    as_text("belief", "gold_probability", float)
    assert compared(*runs) == expected


def test_other_documents_are_refused(runs):
    edit_samples(runs[1], "belief", lambda lines: lines[3].update(doc_hash="other"))
    assert "belief on other documents" in refusal(*runs)
    assert "differs in 1 of 10, first at doc_id 3" in refusal(*runs, "--markdown")
    edit_samples(runs[1], "belief", lambda lines: lines[3].update(doc_id=77))
    assert "only one has doc_id 3" in refusal(*runs)


def test_other_prompts_and_shots_are_named(runs):
    edit_samples(runs[1], "belief", lambda lines: lines[3].update(prompt_hash="other"))
    edit_results(results_path(runs[1]), lambda content: content["n-shot"].update(answers=5))
    expected = ["shots: 2 and 5, for answers", "the prompts of 1 item"]
    assert compared(*runs)["settings_that_differ"] == expected
    rows = parsed(succeed(*runs, "--markdown").stdout).tables[0]
    assert {row[2] for row in rows if row[0] == "answers"} == {"A: 2, B: 5"}


def test_a_setting_hides_only_the_differences_that_it_explains(runs):
    def change(content):
        content["n-shot"]["belief"] = 5
        content["configs"]["answers"]["generation_kwargs"]["max_gen_toks"] = 9

    edit_results(results_path(runs[1]), change)
    for task in ("belief", "answers"):
        edit_samples(
            runs[1], task, lambda lines: [line.update(prompt_hash="other") for line in lines]
        )
    edit_samples(runs[1], "belief", lambda lines: lines[3].update(target_hash="other"))
    expected = ["the prompts of 10 items", "the targets of 1 item"]
    assert compared(*runs)["settings_that_differ"][-2:] == expected


def test_tasks_that_one_run_lacks_are_named_and_none_in_common_is_refused(runs):
    keep_tasks(results_path(runs[1]), "belief", "quiz_long", "quiz_short", "answers")
    assert compared(*runs)["left_out"] == ["quiz", "texts"]
    keep_tasks(results_path(runs[0]), "texts")
    assert "no task in common" in refusal(*runs)


def test_one_models_commands_in_one_folder_are_one_run(runs):
    whole = compared(*runs)["tasks"]
    keep_tasks(copy_later(runs[1], runs[1]), "answers", "texts")
    keep_tasks(results_path(runs[1]), "quiz_short", "quiz_long", "belief")
    assert compared(*runs)["tasks"] == whole


def test_a_repeat_replaces_the_earlier_results_unless_they_are_named(runs):
    later = copy_later(runs[1], runs[0])
    first = json.loads(results_path(runs[0]).read_text())
    edit_results(later, lambda c: c.update(config=first["config"], model_name=first["model_name"]))
    assert "the later results are taken" in succeed(runs[0]).stderr
    figure = as_json(runs[0])["figures"]["belief"]["gold_probability"]
    assert figure == stored_figures(runs[1])["belief", "gold_probability"]
    assert compared(results_path(runs[0]), later)["tasks"] == compared(RUNS)["tasks"]


@pytest.mark.parametrize("other", ["model", "shots", "file name"])
def test_one_folder_may_hold_several_runs(runs, other):
    source = runs[1] if other == "model" else runs[0]
    later = copy_later(source, runs[0], "tuned" if other == "file name" else "results")
    if other == "shots":
        edit_results(later, lambda content: content["n-shot"].update(belief=3))
    comparison = compared(runs[0])
    assert [comparison["baseline"], comparison["run"]] == [str(results_path(runs[0])), str(later)]


@pytest.mark.parametrize("order", ["a0 a5 b0 b5", "a0 a5 b5 b0", "a0 b0 a5 b5", "a0 b0 a5 b0 b5"])
def test_a_loop_over_tasks_and_shots_gives_a_run_for_each_number_of_shots(runs, tmp_path, order):
    folder = tmp_path / "loop"
    folder.mkdir()
    for second, (letter, shots) in enumerate(order.split()):
        task = {"a": "quiz_long", "b": "belief"}[letter]
        path = copy_later(runs[0], folder, later=f"{LATER[:-1]}{second}")
        keep_tasks(path, task)
        edit_results(path, lambda content, n={task: int(shots)}: content["n-shot"].update(n))
    rows = parsed(succeed(folder, "--markdown").stdout).tables[0][1:]
    assert {(row[0], row[2]) for row in rows} == {
        ("quiz_long", "A: 0, B: 5"),
        ("belief", "A: 0, B: 5"),
    }


def test_a_run_without_samples_says_so(runs):
    edit_results(copy_later(runs[0], runs[0]), lambda content: content.update(task_hashes={}))
    assert "without --log_samples, and is left out" in succeed(*runs).stderr
    results_path(runs[0]).unlink()
    assert "again with that flag" in refusal(*runs)


def test_other_programs_files_and_those_of_an_editor_change_nothing(runs):
    expected = compared(*runs)
    (runs[0] / f"notes_{LATER}.json").write_text("[]")
    (runs[0] / f"._results_{LATER}.json").write_bytes(b"\0\5\26\7")
    for path in (results_path(runs[0]), samples_path(runs[0], "answers")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert compared(*runs) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (list.pop, "cut short: it has all the lines of 9 documents"),
        (list.clear, "cut short"),
        (lambda lines: lines.append(lines[0]), "line 21 is damaged: an earlier line has doc_id 0"),
        (lambda lines: lines[2].pop("doc_hash"), "line 3 has no valid 'doc_hash'"),
        (lambda lines: lines[2].update(filter="other"), "no filter 'other'"),
        (lambda lines: lines[2].update(exact_match=0.5), "does not add up"),
        (lambda lines: lines[2].update(exact_match="1/0"), "line 3 is damaged"),
        (lambda lines: lines.insert(1, [1]), "line 2 is damaged: it is not a JSON object"),
    ],
)
def test_damaged_samples_are_refused(runs, change, message):
    edit_samples(runs[1], "answers", change)
    for paths in (runs, runs[1:]):
        said = refusal(*paths)
        assert message in said and str(samples_path(runs[1], "answers")) in said


def test_missing_and_cut_files_are_refused(runs):
    samples = samples_path(runs[0], "belief")
    samples.write_bytes(samples.read_bytes()[:-9])
    assert f"{samples}, line 10 is damaged" in refusal(*runs)
    samples.unlink()
    assert f"{samples} cannot be read" in refusal(*runs)
    results = results_path(runs[0])
    results.write_bytes(results.read_bytes()[:-9])
    assert f"{results} is damaged" in refusal(*runs)


def test_any_part_of_the_results_may_be_wrong_without_a_traceback(runs):
    path = results_path(runs[1])
    text = path.read_text()
    keys = ["results", "configs", "config", "n-shot", "n-samples", "group_subtasks", "versions"]
    for key in [*keys, "higher_is_better"]:
        for value in (None, 3, {}, {"quiz": ["quiz"], "belief": float("inf")}):
            path.write_text(json.dumps(json.loads(text) | {key: value}))
            outcome = seqtool("compare", *runs, "--markdown")
            assert outcome.code == 0 or str(path) in outcome.stderr


def test_a_card_states_shots_and_limits_and_no_secret(runs):
    arguments = "pretrained=gpt2,revision=step7,api_key=SECRET"
    edit_results(results_path(runs[1]), lambda c: c["config"].update(model_args=arguments))
    markdown = succeed(runs[1], "--markdown").stdout
    (table,) = parsed(markdown).tables
    model = "openai-community/gpt2 (revision=step7), by lm-eval's hf"
    assert table[0] == ["task", "metric", "shots", "limit", "items", model]
    rows = {(row[0].strip(), row[1]): row[2:] for row in table[1:]}
    assert rows.keys() == stored_figures(runs[1]).keys()
    share = stored_figures(runs[1])["answers", "exact_match,word"]
    assert rows["answers", "exact_match,word"][:3] == ["2", "10", "10"]
    assert rows["answers", "exact_match,word"][3].startswith(f"{share:.1%} (")
    assert rows["quiz", "acc"][:3] == ["0", "10 a task", "16"]
    assert "SECRET" not in markdown and not list(runs[1].parent.rglob("*.html"))
