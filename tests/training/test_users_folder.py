"""What a user keeps in a run's folder, and reruns that only spell their settings differently."""

import shutil

import pytest

from tests.cli import seqtool, write_jsonl


@pytest.fixture
def train(llama, pairs, tmp_path):
    def run(*settings):
        given = f"model={llama}", f"+data={pairs}", "train.batch_size=2", "train.steps=1"
        return seqtool("train", *given, f"output.dir={tmp_path}", *settings)

    return run


@pytest.mark.parametrize("name", ["report.html", "reference.npy"])
def test_a_first_run_leaves_a_users_file_of_the_same_name(train, tmp_path, name):
    (tmp_path / name).write_text("mine")
    outcome = train()
    assert outcome.code == 2 and f"{name} is in the way" in outcome.stderr
    assert (tmp_path / name).read_text() == "mine"


def test_an_evaluation_replaces_only_a_page_of_seqtools(llama, pairs, tmp_path):
    given = f"model={llama}", f"+data={pairs}", f"output.dir={tmp_path}"
    (page := tmp_path / "report.html").write_text("mine")
    assert seqtool("eval-ppl", *given).code == 2 and page.read_text() == "mine"
    assert seqtool("eval-ppl", *given, "output.overwrite=true").code == 0
    for name in ("results.json", "documents.jsonl"):
        (tmp_path / name).unlink()
    assert seqtool("eval-ppl", *given).code == 0


def test_a_users_links_and_what_they_point_to_survive(train, tmp_path, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("bulk")
    (tmp_path / "best").symlink_to(elsewhere)
    each_step = "train.save_every=1", "train.lr=0.004", "train.warmup_steps=3"
    assert "the learning rate only reaches 0.002" in train("train.steps=2", *each_step).stderr
    first = tmp_path / "checkpoints/step-000001"
    first.symlink_to(shutil.move(first, elsewhere))
    before = sorted(elsewhere.rglob("*"))
    outcome = train("train.steps=4", *each_step, "train.keep_resumable=1")
    assert outcome.code == 0 and "only reaches" not in outcome.stderr, outcome.stderr
    kept = sorted(path.name for path in first.parent.iterdir())
    assert kept == ["step-000003", "step-000004"]
    assert sorted(elsewhere.rglob("*")) == before and (tmp_path / "best").readlink() == elsewhere


def test_a_rerun_may_write_out_loras_usual_alpha(train):
    assert train("train.lora.rank=2").code == 0
    assert "This run had finished" in train("train.lora.rank=2", "train.lora.alpha=4").stderr
    refused = train("train.lora.rank=2", "train.lora.alpha=8")
    assert refused.code == 2 and "train.lora.alpha: was None, is now 8" in refused.stderr
    refused = train("train.lora.rank=2", "data.truncate=right")
    assert refused.code == 2 and "instead of splitting them into windows" in refused.stderr


def test_compare_notices_a_task_that_was_edited_between_runs(train, tmp_path):
    quiz = [{"q": f"w{n}", "options": ["w9", "w10"], "answer": n % 2} for n in range(3, 9)]
    write_jsonl(tmp_path / "quiz.jsonl", quiz)
    for run, shots in (("a", 0), ("b", 1)):
        task = f"data: quiz.jsonl\nprompt: q\nchoices: options\nanswer: answer\nshots: {shots}\n"
        (tmp_path / "quiz.yaml").write_text(task)
        outcome = train(f"train.valid_tasks=[{tmp_path}/quiz.yaml]", f"output.dir={tmp_path / run}")
        assert outcome.code == 0, outcome.stderr
    warning = "these differ in prompts or shots"
    assert warning in seqtool("compare", tmp_path / "a", tmp_path / "b", "--no-page").stdout
    assert warning not in seqtool("compare", tmp_path / "a", tmp_path / "a", "--no-page").stdout


def test_collate_check_replaces_no_file_of_the_users(llama, pairs, tmp_path):
    given = "collate-check", f"model={llama}", f"+data={pairs}", f"output.dir={tmp_path}"
    for name in ("check.json", "report.html"):
        (tmp_path / name).write_text("mine")
    assert "check.json is in the way" in seqtool(*given).stderr
    (tmp_path / "check.json").unlink()
    assert seqtool(*given).code == seqtool(*given).code == 0
    assert (tmp_path / "report.html").read_text() == "mine" and (tmp_path / "check.html").exists()


def test_a_finished_run_whose_metrics_are_gone_says_so_and_keeps_its_result(train, tmp_path):
    assert train().code == 0
    stored = (tmp_path / "train.json").read_bytes()
    (tmp_path / "metrics.jsonl").unlink()
    outcome = train()
    assert outcome.code == 2 and "metrics.jsonl is missing" in outcome.stderr
    assert (tmp_path / "train.json").read_bytes() == stored
