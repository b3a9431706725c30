"""On several ranks, SmolLM2-135M (9 heads, 3 KV heads) gets the scores of one process.

The real torchrun starts the ranks where the launch is under test. The others are forked.
Scoring on two ranks under torchrun shares the launch in training/test_ranks.py.
"""

from contextlib import chdir

import pytest

from tests import models
from tests.cli import seqtool, write_jsonl
from tests.scale import cases
from tests.scale.cases import assert_plain_scores, assert_same_scores, read_json
from tests.scale.launch import all_succeed, forked, succeeds, torchrun

HEADER = "Answer in one word. "
GROUPS = [
    {"prompt": HEADER + "The capital of France is", "completions": [" Paris", " a big city."]},
    {"prompt": HEADER + "Snow is", "completions": [" white", " cold", " white and cold"]},
    {"prompt": "Hi", "completions": ["!", ", and welcome to the show, everybody."]},
    {"prompt": "One, two, three, four, five, six, seven,", "completions": [" eight", " ten"]},
    {"prompt": "def add(a, b):\n    return", "completions": [" a + b", " a - b"]},
]


def scored_alone(model, folder):
    """The command line, and the folder of its run in one process."""
    data = write_jsonl(folder / "groups.jsonl", GROUPS)
    command = ["score-logprobs", f"data={data}", f"model={model}"]
    assert seqtool(*command, f"output.dir={folder}").code == 0
    return command, folder


@pytest.fixture(scope="module")
def smol(tmp_path_factory, quick_model):
    """Its first four layers and its first tokens. The ranks would treat the rest alike."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path_factory.mktemp("smol")
    tokenizer = AutoTokenizer.from_pretrained(quick_model)
    model = AutoModelForCausalLM.from_pretrained(models.SMOL, num_hidden_layers=4)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return scored_alone(folder, tmp_path_factory.mktemp("alone"))


def test_sequence_parallel_rounding_stays_small_through_all_layers(tmp_path):
    command, alone = scored_alone(models.SMOL, tmp_path)
    succeeds(2, *command, "parallel=sp2", f"output.dir={tmp_path / 'sp'}")
    assert_same_scores(tmp_path / "sp", alone)


def assert_one_folder_and_one_report(cwd, alone, outcomes):
    assert all(outcome.code == 0 for outcome in outcomes), outcomes
    (folder,) = cwd.glob("outputs/*/*")
    assert_same_scores(folder, alone)
    assert read_json(folder / "run.json")["provenance"]["ranks"] == len(outcomes)
    assert sum(outcome.stdout.count("Scores are in") for outcome in outcomes) == 1
    assert sum(outcome.stderr.count("groups: 100%") for outcome in outcomes) == 1


def test_torchrun_may_start_a_single_rank(smol, tmp_path):
    command, alone = smol
    assert_one_folder_and_one_report(tmp_path, alone, [torchrun(1, *command, cwd=tmp_path)])


def test_data_parallel_makes_one_folder_and_one_report(smol, tmp_path):
    command, alone = smol
    with chdir(tmp_path):
        outcomes = forked(3, *command)
    assert_one_folder_and_one_report(tmp_path, alone, outcomes)


def test_two_ranks_sweep_over_data_sp2_and_fsdp(smol, saved, tmp_path):
    command, alone = smol
    ids = cases.documents(1, 22, 22)[0]["input_ids"]
    edge = [{"prompt_ids": ids[:12], "completion_ids": [ids[12:]]}]  # fills the first shard
    tiny = ["score-logprobs", f"data={write_jsonl(tmp_path / 'edge.jsonl', edge)}"]
    commands = [
        [*command, "-m", "parallel=data,sp2,fsdp", f"output.dir={tmp_path / 'sweep'}"],
        [*tiny, f"model={saved()[1]}", "parallel=sp2", f"output.dir={tmp_path / 'edge'}"],
    ]
    all_succeed(2, commands)
    for job in "012":
        assert_same_scores(tmp_path / "sweep" / job, alone)
        assert (
            "packed" in read_json(tmp_path / "sweep" / job / "run.json")["provenance"]["fast_paths"]
        )
    assert_plain_scores(tmp_path / "edge", saved()[0], edge)


def test_four_ranks_as_two_times_sp2_and_with_one_row(smol, saved, tmp_path):
    command, alone = smol
    row = cases.documents(1)
    tiny = ["score-logprobs", f"data={write_jsonl(tmp_path / 'row.jsonl', row)}"]
    commands = [
        [*command, "parallel=sp2", f"output.dir={tmp_path / 'sp'}"],
        [*tiny, f"model={saved()[1]}", f"output.dir={tmp_path / 'row'}"],
    ]
    all_succeed(4, commands)
    assert_same_scores(tmp_path / "sp", alone)
    assert_plain_scores(tmp_path / "row", saved()[0], row)


def test_an_error_is_said_once_and_ends_torchruns_report(tmp_path):
    outcome = torchrun(2, "eval-ppl", "data=absent.jsonl", cwd=tmp_path)
    lines = outcome.stderr.splitlines()
    assert outcome.code != 0
    assert sum(line.startswith("Error on rank") for line in lines) == 1
    assert "absent.jsonl does not exist" in lines[-2]
    assert "seqtool/cli" not in outcome.stderr  # the one traceback is torchrun's own
