import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from omegaconf import OmegaConf

from seqtool.cli.help import COMMANDS
from tests import field, models
from tests.cli import command_line, config_from_hydra, config_without_hydra, write_jsonl

CONF = Path(__file__).parents[2] / "conf"
OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def composed(*arguments):
    outcome = command_line("eval-ppl", *arguments, "--cfg", "job", "--resolve")
    assert outcome.code == 0, outcome.stderr
    return yaml.safe_load(outcome.stdout)


def in_a_process(*arguments, **environment):
    """The outcome, and whether torch was imported."""
    command = [sys.executable, "-X", "importtime", "-m", "seqtool", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    lines = done.stderr.splitlines()
    done.stderr = "\n".join(line for line in lines if not line.startswith("import time:"))
    return done, any(line.endswith(" torch") for line in lines if line.startswith("import time:"))


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "objective=dpo reference=gpt2 data.sets.b=a.txt data.sets.a.limit=3 train.lr=1",
        "+data=sample protocol.window=8 protocol=lm_eval logger=wandb output.keep=a,007",
        "task=sample-quiz task.choices=[a,b] task.prompt=a\\nb task.data.limit=2 model=.",
        "train.betas=[0,0.5] train.valid={v1.5:2024} train.keep_checkpoints=all seed=1e3",
    ],
)
def test_the_config_that_other_tests_pass_is_hydras(arguments):
    """The representations also show the order of keys, and whether a number is whole."""
    words = arguments.split()
    assert repr(config_without_hydra(*words)) == repr(config_from_hydra(*words))


@pytest.mark.parametrize(
    ("flags", "jobs", "compositions"), [([], 1, 1), (["-m", "protocol.window=8,16"], 2, 3)]
)
def test_each_config_is_composed_once(flags, jobs, compositions):
    """A sweep has a config of its own, beside those of its jobs."""
    real = ConfigLoaderImpl.load_configuration
    settings = f"+data={field.DOCS}", f"model={field.models() / 'base'}", "output.dir=out"
    with patch.object(ConfigLoaderImpl, real.__name__, autospec=True, side_effect=real) as spy:
        assert command_line("collate-check", *settings, *flags).code == 0
    assert len(list(Path("out").rglob("check.json"))) == jobs
    assert spy.call_count == compositions


def test_a_number_stays_one_where_a_word_may_stand_too():
    assert config_from_hydra("train.keep_checkpoints=3").train.keep_checkpoints == 3


def test_a_hook_that_hydra_has_renamed_fails_loudly(monkeypatch):
    monkeypatch.delattr(ConfigLoaderImpl, "_compose_config_from_defaults_list")
    outcome = command_line("eval-ppl", "--cfg", "job")
    assert outcome.code == 1 and "has no `_compose_config_from_defaults_list`" in outcome.stderr


def test_hydra_can_account_for_its_work():
    assert "protocol/default" in in_a_process("eval-ppl", "--info", "defaults")[0].stdout
    done, _ = in_a_process("eval-ppl", "hydra.verbose=true")
    assert done.returncode == 2 and "No data was given" in done.stderr


def test_help_lists_every_option_without_importing_torch():
    done, imported_torch = in_a_process("--help")
    assert done.returncode == 0 and not imported_torch
    assert all(option.split("=")[1] in done.stdout for option in OPTIONS)


@pytest.mark.parametrize("words", [[], *([command] for command in COMMANDS)])
def test_help_fits_80_columns(words, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = command_line(*words, "--help").stdout.splitlines()
    assert len(lines) > 10 and [line for line in lines if len(line) > 80] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    outcome = command_line(command, "--help")
    assert outcome.code == 0 and f"seqtool {command}" in outcome.stdout
    assert command_line("help", command) == outcome


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes(option):
    group, name = option.split("=")
    expected = yaml.safe_load((CONF / group / f"{name}.yaml").read_text())
    assert expected.items() <= composed(option)[group].items()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["eval-pl"], "Did you mean 'eval-ppl'?"),
        (["eval-ppl"], "No data was given"),
        (["eval-ppl", "rows.jsonl"], "+data=rows.jsonl"),
        (["eval-ppl", "--batch-size", "4"], "key=value"),
        (["eval-ppl", "+data=sampel"], "Did you mean 'sample'?"),
        (["eval-ppl", "protocol.windw=4"], "Did you mean 'protocol.window'?"),
        (["eval-ppl", "+temperature=2"], "Did you mean 'score.temperature'?"),
        (["eval-ppl", "precision=bf61"], "Did you mean 'bf16'?"),
        (["eval-ppl", "precision=bf16,fp32"], "add -m"),
        (["eval-ppl", "precision=[bf16,fp32]"], "takes one option"),
        (["eval-ppl", "precision=null"], "no option 'null'"),
        (["eval-ppl", "protocol="], "Its options are default"),
        (["eval-ppl", "protocol.window=8,16"], "add -m"),
        (["eval-ppl", "output.dir="], "output.dir is empty"),
        (["eval-ppl", "output.dir=a${"], "output.dir cannot hold"),
        (["eval-ppl", "+data=sample", "model.adapter="], "model.adapter is empty"),
        (["eval-ppl", "+data=sample", "model=https://example.invalid/a/b"], "is a URL"),
        (["eval-ppl", "output=here"], "Write output.dir=..."),
        (["eval-ppl", "data.sets=[a.txt,b.txt]"], "Write data.sets.<name>=..."),
        (["eval-ppl", "data=a.txt,b.txt"], "data.sets.<name>=<path>"),
        (["eval-ppl", "+data=sample", "reference.precision=fp32"], "there is no reference"),
        (["score-logprobs", "+data=sample", "reference.revision=v1"], "there is no reference"),
        (["eval-ppl", "model=gtp2"], "Did you mean 'gpt2'?"),
        (["eval-ppl", "model=gpt2,distilgpt2"], "add -m"),
        (["eval-ppl", "protocol.window=big"], "protocol.window: Value 'big'"),
        (["eval-ppl", "score.temperature=0"], "must be above 0"),
        (["eval-ppl", "score.temperature=nan"], "finite"),
        (["eval-ppl", "data.truncate=lfet"], "Did you mean 'left'?"),
        (["eval-ppl", "output.dir=${nothing}"], "nothing"),
        (["eval-ppl", "+data=sample", "model=./missing"], "no folder ./missing"),
        (["eval-ppl", "+data=sample", "model=."], "no config.json"),
        (["eval-ppl", "+data=sample", "collator._target_=a.b"], "only in collate-check"),
        (["eval-ppl", "+data=sample", "device=tpu"], "device=tpu is not available"),
        (["eval-ppl", "+data=sample", "parallel=sp2"], "torchrun --nproc-per-node 2"),
        (["eval-ppl", "-m", "+data=sample", "chunk.size=4,0"], "chunk.size must be at least 1"),
    ],
)
def test_bad_usage_gets_a_short_message(arguments, message):
    outcome = command_line(*arguments)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert message in outcome.stderr and len(outcome.stderr.splitlines()) <= 6


@pytest.mark.parametrize("command", ["eval-ppl", "score-logprobs", "collate-check", "train"])
def test_a_bad_data_path_is_refused_before_torch_is_imported(command):
    done, imported_torch = in_a_process(command, "+data=missing.jsonl")
    assert done.returncode == 2 and "missing.jsonl" in done.stderr and not imported_torch
    assert list(Path().glob("outputs/*/*")) == []


def test_a_refused_run_leaves_the_users_own_folder():
    Path("mine").mkdir()
    assert command_line("eval-ppl", "hydra.run.dir=mine").code == 2 and Path("mine").is_dir()


@pytest.mark.parametrize(
    "name", ["a b.jsonl", "é=1,2.jsonl", "[x](y).jsonl", "${x}.jsonl", "it's.jsonl"]
)
@pytest.mark.parametrize("key", ["data", "+data"])
def test_any_file_name_works(key, name):
    Path(name).touch()
    assert composed(f"{key}={name}")["data"]["path"] == name


def test_values_that_hydras_grammar_would_reject():
    config = composed(
        "output.dir=résultats/a=b",
        "data.delimiter=,",
        "data.sets.web=c4.jsonl",
        "data.sets.wiki.limit=3",
    )
    assert (config["output"]["dir"], config["data"]["delimiter"]) == ("résultats/a=b", ",")
    assert config["data"]["sets"] == {"web": "c4.jsonl", "wiki": {"limit": 3}}
    assert composed("data.sets={a: x.jsonl}")["data"]["sets"] == {"a": "x.jsonl"}


@pytest.mark.parametrize(
    "setting, expected",
    [
        ("output.dir=1.10", "1.10"),
        ("output.dir=1e-4", "1e-4"),
        ("output.dir=runs/${seed}", "runs/0"),
        ("output.dir=null", None),
        ("model.revision=1234e56", "1234e56"),
        ("logger.name=true", "true"),
        ("logger.name=range(3)", "range(3)"),
        ("data.path=[ab]", "[ab]"),
        ("data.delimiter=\t", "\t"),
        ("data.sets.year=2024", "2024"),
        ("data.sets.web.path=1_000", "1_000"),
        ("data.sets.web={path:a.txt,limit:2}", {"path": "a.txt", "limit": 2}),
        ("data.template_args.think=false", False),
        ("logger.train_tokens=2.5e9", 2_500_000_000),
        ("output.keep=source", ["source"]),
        ("output.keep=source,year", ["source", "year"]),
        ("output.keep=[source]", ["source"]),
    ],
)
def test_a_value_is_read_as_its_setting_needs(setting, expected):
    outcome = command_line("eval-ppl", setting, "--cfg", "job", "--resolve")
    value = OmegaConf.select(OmegaConf.create(outcome.stdout), setting.partition("=")[0])
    assert value == expected


def test_null_means_no_reference_and_no_logger():
    config = composed("reference=gpt2", "reference=null", "logger=null")
    assert config["reference"]["path"] is None and not config["logger"]["wandb"]


def test_a_sweep_keeps_each_items_spelling(quick_model, monkeypatch):
    monkeypatch.setenv("HOME", str(quick_model.parent))
    outcome = command_line(
        "eval-ppl", "-m", "+data=sample", "data.limit=1", f"model.path=~/{quick_model.name}",
        "data.name=1.10,1e-4", "output.dir=sweep",
    )  # fmt: skip
    assert outcome.code == 0, outcome.stderr
    results = [json.loads(Path(f"sweep/{job}/results.json").read_text()) for job in (0, 1)]
    assert [list(result["datasets"]) for result in results] == [["1.10"], ["1e-4"]]


def test_progress_ends_whole_when_rows_are_joined(quick_model):
    write_jsonl(Path("short.jsonl"), [{"text": "Hello there."}] * 9)
    outcome = command_line(
        "eval-ppl", "+data=short.jsonl", f"model={quick_model}", "protocol=hf_guide"
    )
    assert "short: 100%" in outcome.stderr


def test_score_logprobs_says_that_it_ignores_a_logger(quick_model):
    settings = ["+data=sample", "data.limit=1", f"model={quick_model}", "logger=tensorboard"]
    outcome = command_line("score-logprobs", *settings)
    assert outcome.code == 0 and "sends nothing to trackers" in outcome.stderr


def test_a_reference_and_several_loggers():
    config = composed("reference=gpt2", "logger=[wandb,tensorboard]", "model=owner/name")
    assert config["reference"]["path"] == "openai-community/gpt2"
    assert config["model"]["path"] == "owner/name"
    assert config["logger"]["wandb"] and config["logger"]["tensorboard"]
    assert composed("logger=wandb,tensorboard")["logger"] == config["logger"]


def test_a_config_dir_adds_options_and_wins_over_the_packaged_ones():
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/gpt2.yaml").write_text("path: my/gpt2\n")
    Path("mine/model/typo.yaml").write_text("pth: my/gpt2\n")
    assert composed("--config-dir", "mine", "model=gpt2")["model"]["path"] == "my/gpt2"
    outcome = command_line("eval-ppl", "--config-dir", "mine", "model=typo")
    assert outcome.code == 2 and "Did you mean 'model.path'?" in outcome.stderr


def test_a_sweep_mixes_presets_and_paths_and_outlives_a_failed_job(quick_model):
    write_jsonl(Path("mine.jsonl"), [{"text": "Hello there."}])
    outcome = command_line(
        "eval-ppl", "+data=sample,missing.jsonl,mine.jsonl", "-m", f"model={quick_model}",
        "data.limit=2", "output.dir=sweep",
    )  # fmt: skip
    assert outcome.code == 2 and "missing.jsonl" in outcome.stderr
    results = {
        p.parent.name: json.loads(p.read_text()) for p in Path().glob("sweep/*/results.json")
    }
    assert {job: list(result["datasets"]) for job, result in results.items()} == {
        "0": ["sample"],
        "2": ["mine"],
    }
    heading = f"Job #2: data=mine.jsonl model={quick_model} data.limit=2 output.dir=sweep"
    assert heading in outcome.stdout.splitlines()


@pytest.mark.parametrize("flags, folder", [([], "out"), (["-m"], "out/0")])
def test_hydras_record_is_of_the_run_in_the_folder(flags, folder):
    models.tiny("llama").save_pretrained("small")
    write_jsonl(Path("ids.jsonl"), [{"input_ids": [4, 5]}, {"input_ids": [6, 7]}])
    common = ["data=ids.jsonl", "output.dir=out"]

    def record_after(code, *settings):
        assert command_line("score-logprobs", *flags, *common, *settings).code == code
        return {path: path.read_text() for path in Path("out").rglob("*.yaml")}

    record_after(2, "model=./missing")
    first = record_after(0, "model=small")
    overrides = Path(folder, ".hydra/overrides.yaml")
    assert yaml.safe_load(first[overrides]) == [*common, "model=small"]
    assert record_after(2, "model=small", "data.limit=1") == first
    assert record_after(2, "model=./missing", "output.overwrite=true") == first
    replaced = record_after(0, "model=small", "data.limit=1", "output.overwrite=true")
    assert "data.limit=1" in replaced[overrides]


def test_a_run_prints_no_clutter_and_lands_in_hydras_folder(quick_model):
    done, _ = in_a_process("eval-ppl", "+data=sample", f"model={quick_model}", "data.limit=3")
    assert done.returncode == 0 and "perplexity" in done.stdout.lower()
    labels = [line.split()[0] for line in done.stderr.splitlines()]
    assert labels[:4] == ["model", "precision", "window", "data"] and set(labels[4:]) == {"sample:"}
    (results,) = Path("outputs").glob("*/*/results.json")
    assert (results.parent / ".hydra/config.yaml").exists()


def test_offline_a_missing_model_is_refused_before_torch_is_imported():
    done, imported_torch = in_a_process(
        "eval-ppl", "+data=sample", "model=owner/name", HF_HUB_OFFLINE="1"
    )
    assert done.returncode == 1 and "HF_HUB_OFFLINE is set" in done.stderr
    assert len(done.stderr.splitlines()) == 1 and not imported_torch


def test_models_that_cannot_give_right_numbers_are_refused(quick_model):
    model = models.tiny("llama")
    model.save_pretrained("small")
    model.model.save_pretrained("headless")
    write_jsonl(Path("ids.jsonl"), [{"input_ids": [4, 5]}])
    for settings, message in [
        (["model=small", "+data=sample"], "model.tokenizer"),
        (["model=small", "+data=sample", f"model.tokenizer={quick_model}"], "knows 97"),
        (["model=headless", "+data=ids.jsonl"], "lm_head.weight"),
    ]:
        outcome = command_line("eval-ppl", *settings)
        assert outcome.code == 2 and message in outcome.stderr


def test_messages_outlive_hydras_disabled_logging():
    settings = "+data=missing.jsonl", "train.lr=1"
    outcome = command_line("eval-ppl", "hydra/job_logging=disabled", *settings)
    assert "does not use train.lr" in outcome.stderr


def test_a_broken_interpolation_under_an_odd_name_gets_a_message():
    outcome = command_line("eval-ppl", "data.sets.größe='${a'")
    assert outcome.code == 2 and len(outcome.stderr.splitlines()) <= 6
