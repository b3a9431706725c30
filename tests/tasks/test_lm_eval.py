"""The presets and the model for lm-eval, against the real lm-eval and its own task files."""

import os
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import lm_eval.tasks
import numpy as np
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from sqlitedict import SqliteDict
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from scripts.parity.lm_eval_tasks import FILES, definition, logprobs_of, peer_samples
from scripts.parity.sample_items import SUBJECTS, sample_rows
from scripts.parity.sample_tasks import NAMES, write_tasks
from seqtool import Scorer
from seqtool.config import DataConfig, TaskConfig
from seqtool.errors import ConfigError
from seqtool.lm_eval import SeqtoolLM
from seqtool.tasks.definitions import presets, tasks_of
from seqtool.tasks.templates import Field
from tests import field, models
from tests.cli import write_jsonl
from tests.ranks import in_ranks
from tests.scale.launch import succeeds
from tests.tasks import evaluated, lm_eval_program

METRICS = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
PEER_TASKS = Path(lm_eval.tasks.__file__).parent


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer is small, adds BOS, and has a chat template that writes BOS itself."""
    folder = tmp_path_factory.mktemp("model")
    texts = [str(sample_rows(name, 9)) for name in FILES]
    tokenizer = models.tokenizer(models.SMOL_INSTRUCT).train_new_from_iterator(texts, 600)
    bos = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{bos[0]} $A", None, [bos])
    tokenizer.save_pretrained(folder)
    models.tiny("llama", vocab_size=600, max_position_embeddings=512).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def peer(model):
    found = HFLM(str(model), device="cpu", batch_size=8)
    assert found.tok_encode("a")[0] == found.tokenizer.bos_token_id
    return found


def assert_equal(lines, samples):
    for line, sample in zip(lines, samples, strict=True):
        found = line["logprobs"] + line.get("unconditional_logprobs", [])
        np.testing.assert_allclose(found, logprobs_of(sample), atol=1e-3)
        assert all(line[key] == sample[key] for key in METRICS if key in sample)


@pytest.mark.parametrize(("shots", "chat"), [(0, False), (5, False), (0, True), (2, True)])
def test_every_preset(model, peer, tmp_path, shots, chat):
    sets = {name: sample_rows(name, 14) for name in FILES}
    files = [f"data.sets.{n}={write_jsonl(tmp_path / f'{n}.jsonl', sets[n])}" for n in sets]
    settings = [f"task=[{','.join(sets)}]", f"task.shots={shots}", f"task.chat={chat}"]
    _, lines = evaluated(model, tmp_path / "run", *settings, *files, "task.shot_order=fresh")
    for name, rows in sets.items():
        samples = peer_samples(peer, name, rows, None, shots, chat, fewshot_config=None)
        assert_equal([line for line in lines if line["task"] == name], samples)


@pytest.mark.parametrize("name", sorted(FILES.keys() - {"blimp", "lambada_openai"}))
def test_shots_from_the_split_that_lm_eval_takes(model, peer, tmp_path, name):
    rows, pool = sample_rows(name, 6), sample_rows(name, 12, first=6)
    (task,) = tasks_of(TaskConfig([name], shots=3), DataConfig())
    (hub := tmp_path / "hub").mkdir()
    splits = {task.data.split: rows, task.shot_data.split: pool}
    files = [{"split": s, "path": write_jsonl(hub / f"{s}.jsonl", splits[s]).name} for s in splits]
    card = {"configs": [{"config_name": task.data.config or "default", "data_files": files}]}
    (hub / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    settings = [f"task={name}", f"+data=hf:{hub}", "task.shots=3"]
    order = ["task.shot_order=fresh"] * (name != "mmlu")
    _, lines = evaluated(model, tmp_path / "run", *settings, *order)
    assert_equal(lines, peer_samples(peer, name, rows, pool, 3))


def test_every_accuracy_with_fixed_shots_and_a_cut(model, tmp_path):
    rows = sample_rows("arc_easy", 30)
    settings = ["task=arc_easy", "task.shots=3", "task.mutual_info=true", "data.max_length=61"]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    tasks, lines = evaluated(model, tmp_path / "run", f"+data={data}", *settings)
    metrics = [
        {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in METRICS
    ]
    changes = {"metric_list": metrics, "fewshot_config": {"sampler": "first_n"}}
    short = HFLM(str(model), device="cpu", max_length=60)
    samples = peer_samples(short, "arc_easy", rows, None, 3, **changes)
    assert_equal(lines, samples)
    assert tasks["arc_easy"]["right"] == {key: sum(s[key] for s in samples) for key in METRICS}
    assert tasks["arc_easy"]["flags"]["truncated"]["count"] == 30


@pytest.mark.parametrize("name", FILES)
def test_a_preset_reads_what_lm_eval_reads(name):
    theirs = definition(name, SUBJECTS.get(name, [None])[0])
    (task,) = tasks_of(TaskConfig([name]), DataConfig())
    assert task.data.path == f"hf:{theirs['dataset_path']}"
    assert task.data.split == (theirs.get("test_split") or theirs["validation_split"])
    assert name in SUBJECTS or task.data.config == theirs["dataset_name"]
    assert {*FILES, "sample-quiz"} == {*presets()}


def test_every_subject_is_there_with_its_description():
    blimp, mmlu = tasks_of(TaskConfig(["blimp", "mmlu"]), DataConfig())
    theirs = yaml.safe_load((PEER_TASKS / "blimp/_blimp.yaml").read_text())["task"]
    assert sorted(f"blimp_{each.config}" for each in blimp.sources(blimp.data)) == sorted(theirs)
    subjects = [path.stem[5:] for path in PEER_TASKS.glob("mmlu/default/mmlu_*.yaml")]
    description = Field("", mmlu.rules.description, is_text=True)
    assert len(subjects) == 57
    for subject in subjects:
        assert description({"subject": subject}) == definition("mmlu", subject)["description"]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["hellaswag", "winogrande", "lambada_openai", "blimp"])
def test_the_back_end_gives_lm_evals_own_results(model, name, chat):
    ours, theirs = (
        peer_samples(
            kind(str(model), max_length=100, device="cpu"),
            name,
            sample_rows(name, 8),
            None,
            2,
            chat,
        )
        for kind in (SeqtoolLM, HFLM)
    )
    assert_equal([sample | {"logprobs": logprobs_of(sample)} for sample in ours], theirs)


def test_the_back_end_rolls_over_documents(model):
    texts = ["Box", "What lay in the box? " * 20]
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0, ("wiki", 0, 1)) for text in texts]
    ours, theirs = (kind(str(model), max_length=16, device="cpu") for kind in (SeqtoolLM, HFLM))
    found, expected = (each.loglikelihood_rolling(requests) for each in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-3)


PROMPTS = ["Box", "What lay in the box? " * 20, "Ann lent box 3 to", "It held a kettle"]


def to_generate(prompts, **settings):
    settings = {"until": ["\n"], "max_gen_toks": 6, **settings}
    return [Instance("generate_until", {}, (prompt, settings), 0) for prompt in prompts]


@pytest.mark.parametrize("batch_size", [1, 3, "auto"])
def test_the_back_end_generates_lm_evals_own_text(model, batch_size):
    options = {"max_length": 40, "device": "cpu", "batch_size": batch_size, "max_batch_size": 2}
    ours, theirs = (kind(str(model), **options) for kind in (SeqtoolLM, HFLM))
    choice = [Instance("loglikelihood", {}, ("What lay in the", " box"), 0)]
    before = ours.loglikelihood(choice)
    texts = ours.generate_until(to_generate(PROMPTS))
    assert texts == theirs.generate_until(to_generate(PROMPTS)) and len(set(texts)) > 1
    assert ours.loglikelihood(choice) == before


def test_generation_leaves_a_loaded_model_and_its_tokenizer_as_they_were(model):
    network = models.tiny(
        "llama", vocab_size=600, tie_word_embeddings=False, attention_dropout=0.5
    ).eval()
    tokenizer = AutoTokenizer.from_pretrained(model)
    expected = HFLM(network, tokenizer=tokenizer).generate_until(to_generate(PROMPTS[2:]))
    tokenizer.pad_token = None
    network.config.tie_word_embeddings = True  # as in checkpoints whose head was trained apart
    back_end = SeqtoolLM(Scorer(network.train(), tokenizer))
    assert back_end.generate_until(to_generate(PROMPTS[2:])) == expected
    assert network.training and tokenizer.pad_token is None
    assert network.lm_head.weight is not network.get_input_embeddings().weight


@pytest.mark.parametrize(("add_bos_token", "start"), [(None, []), (True, [0])])
def test_a_prompt_for_generation_obeys_add_bos_token(add_bos_token, start):
    back_end = SeqtoolLM(str(field.models() / "base"), add_bos_token=add_bos_token, device="cpu")
    fed = []
    embeddings = back_end.scorer.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].tolist()))
    back_end.generate_until(to_generate(["What melts ice?"], max_gen_toks=1))
    assert fed == [[start + back_end.tokenizer.encode("What melts ice?")]]


def evaluate_as_a_rank(rank, size, model, folder):
    """Return lm-eval's figures and samples, and what this rank did with requests of its own."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    with chdir(folder):
        manager = lm_eval.tasks.TaskManager(include_path=".", include_defaults=False)
        back_end = SeqtoolLM.create_from_arg_string(f"pretrained={model}", {"device": "cpu"})
        with patch.object(back_end.scorer, "score", wraps=back_end.scorer.score) as score:
            back_end.loglikelihood([Instance("loglikelihood", {}, ("A", " box"), 0)])
        sampled = back_end.generate_until(to_generate(["Box"] * 2, do_sample=True, temperature=2.0))
        options = {"task_manager": manager, "limit": 5, "bootstrap_iters": 0, "use_cache": "cache"}
        with patch("lm_eval.evaluator.add_env_info"):  # It takes seconds to list the packages.
            results = lm_eval.simple_evaluate(back_end, tasks=NAMES, **options)
    refusal = None
    try:
        back_end.generate_until(to_generate([f"Box {rank}"]))
    except ConfigError as error:
        refusal = str(error)
    return results and (results["results"], results["samples"]), score.call_count, sampled, refusal


def test_two_ranks_give_one_ranks_shots_texts_and_figures(model, tmp_path, monkeypatch):
    write_tasks(tmp_path)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.setenv(name, "")
    (figures, samples), *_ = evaluate_as_a_rank(0, 1, model, tmp_path)
    # Rank 1's cache is empty, and rank 0's keeps every other answer, so the ranks start unlike.
    with SqliteDict(tmp_path / "cache_rank0.db", autocommit=True) as cache:
        for key in list(cache)[::2]:
            del cache[key]
    main, other = in_ranks(2, evaluate_as_a_rank, 2, model, tmp_path)

    (found_figures, found_samples), scorings, sampled, refusal = main
    for name, result in figures.items():
        expected = {key: value for key, value in result.items() if isinstance(value, float)}
        assert expected
        assert {key: found_figures[name][key] for key in expected} == pytest.approx(expected, 1e-4)
    for key in ("arguments", "resps"):
        assert [s[key] for s in found_samples["answers"]] == [s[key] for s in samples["answers"]]
    assert other[0] is None and (scorings, other[1]) == (1, 0)
    assert sampled == other[2] and sampled[0] != sampled[1]
    assert "different requests" in refusal


@pytest.mark.parametrize(
    ("name", "add_bos_token", "expected"),
    [
        ("base", None, [-22.60, -34.63]),
        ("base", True, [-21.63, -33.16]),
        ("bos-flag", None, [-21.63, -33.16]),
        ("bos-flag", True, [-21.63, -33.16]),
        ("bos-flag", False, [-22.60, -34.63]),
    ],
)
def test_the_back_end_obeys_add_bos_token(name, add_bos_token, expected):
    back_end = SeqtoolLM(str(field.models() / name), add_bos_token=add_bos_token, device="cpu")
    pairs = [("What melts ice?", choice) for choice in (" heat", " cold")]
    answers = back_end.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    assert [logprob for logprob, _ in answers] == pytest.approx(expected, abs=0.01)
    assert back_end.tok_encode("<|endoftext|>Ice").count(0) == 1


def test_the_back_end_puts_no_eos_between_a_context_and_its_continuation():
    scorer = Scorer.from_pretrained(field.models() / "base", device="cpu")
    ends = TemplateProcessing("<|endoftext|> $A <|endoftext|>", None, [("<|endoftext|>", 0)])
    scorer.tokenizer.backend_tokenizer.post_processor = ends
    request = Instance("loglikelihood", {}, ("What melts ice?", " heat"), 0)
    assert SeqtoolLM(scorer).loglikelihood([request])[0][0] == pytest.approx(-21.63, abs=0.01)


def test_the_back_end_from_lm_evals_command_line(model, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", sample_rows("piqa", 8))
    task = {"include": str(PEER_TASKS / "piqa/piqa.yaml"), "task": "own", "dataset_path": "json"}
    task["dataset_kwargs"] = {"data_files": {"train": str(data), "validation": str(data)}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(task))
    options = ["--model", "seqtool", "--tasks", tmp_path / "own.yaml", "--device", "cpu"]
    options += ["--model_args", f"pretrained={model},dtype=float32"]
    with chdir(tmp_path):
        shown = succeeds(1, *options, program=lm_eval_program.run)
    tasks, _ = evaluated(model, tmp_path / "run", "task=piqa", f"+data={data}")
    row = next(line for line in shown.stdout.splitlines() if "|acc " in line)
    assert float(row.split("|")[7]) == tasks["piqa"]["acc"]
