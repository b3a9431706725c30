"""A user's YAML files mean what the same settings do on the command line."""

from pathlib import Path

import pytest

from seqtool.cli import job
from seqtool.cli.unused import unused_settings
from seqtool.config.fields import Command
from tests.cli import command_line

GLOBAL = "# @package _global_\n"
TYPED = ["model=gpt2", "data=my rows.jsonl", "reference=owner/name", "precision=bf16"]
TYPED += ["task=[piqa,copa]", "logger=[wandb,tensorboard]", "protocol=lm_eval"]
CHOICES = [each.replace("=", ": ") for each in TYPED]


def listed(*entries):
    return "defaults:\n" + "".join(f"  - {entry}\n" for entry in entries)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.fixture(autouse=True)
def jobs(tmp_path, monkeypatch):
    """Each job's config and warnings, in place of running it."""
    monkeypatch.chdir(tmp_path)
    seen = []

    def note(self, request):
        config, warnings = request.config, []
        if config.data.path:
            warnings = unused_settings([], config, Command.EVAL_PPL, request.file_keys)
        seen.append((config, warnings))
        return 0

    monkeypatch.setattr(job.JobRunner, "run", note)
    return seen


@pytest.fixture
def config(jobs):
    def of(*arguments):
        outcome = command_line("eval-ppl", *arguments)
        assert outcome.code == 0, outcome.stderr
        return jobs[-1][0]

    return of


def test_each_way_to_choose_equals_the_command_line(config):
    expected = config(*TYPED)
    assert expected.task.include == ["piqa", "copa"] and expected.data.path == "my rows.jsonl"
    for text in [
        "\n".join(CHOICES),
        listed(*CHOICES),
        listed("config", *(f"override {each}" for each in CHOICES), "_self_"),
    ]:
        write("conf/config.yaml", text)
        assert config("--config-path", "conf") == expected
    for text in ["\n".join(CHOICES), listed(*(f"override /{each}" for each in CHOICES))]:
        write("mine/experiment/a.yaml", "\ufeff" + GLOBAL + text)
        assert config("-cd", "mine", "+experiment=a") == expected


@pytest.mark.parametrize("flags", ["-cn conf/a.yaml", "-cp conf -cn a", "-cn ../{here}/conf/a"])
def test_a_file_is_found_from_the_working_directory(config, flags):
    write("conf/a.yaml", "data: web\nseed: 3")
    write("conf/data/web.yaml", "path: web.jsonl")
    found = config(*flags.format(here=Path.cwd().name).split())
    assert (found.seed, found.data.path) == (3, "web.jsonl") and "SmolLM2" in found.model.path


def test_the_command_line_wins_over_each_way_to_choose(config):
    typed = ["model=distilgpt2", "data=b.jsonl", "precision=fp32", "chunk=small", "logger=none"]
    typed += ["parallel=sp2", "objective=simpo", "seed=2"]
    expected = config(*typed, "data.limit=3")
    write("a.yaml", "model: gpt2\ndata: wikitext2\ndata.limit: 3\nlogger: wandb\nseed: 1")
    assert config("-cn", "a", *typed) == expected
    sections = (
        "model: {path: a/b, revision: v1}\ndata: {path: a.jsonl, name: a, limit: 3}\n"
        "precision: {name: bf16}\nchunk: {size: 5}\nlogger: {wandb: true}\n"
        "parallel: {sp_degree: 4}\nobjective: {name: dpo, beta: 0.3}"
    )
    write("experiment/a.yaml", GLOBAL + sections)
    assert config("-cd", ".", *typed, "experiment=a") == expected


def test_no_command_line_leaves_a_trace_in_the_next(config):
    packaged = config("model=gpt2")
    for path in ("my/first", "my/second"):
        write("mine/model/gpt2.yaml", f"path: {path}")
        found = config("-cd", "mine", "model=gpt2", "seed=7", "data.sets.a=a.jsonl")
        assert found.model.path == path
    assert config("model=gpt2") == packaged


def test_a_typed_text_replaces_a_files_data(config):
    for text in ["data: wikitext2", "data: {path: a.jsonl}", "data: {text: theirs}"]:
        write("experiment/a.yaml", GLOBAL + text)
        assert config("-cd", ".", "data.text=a", "+experiment=a") == config("data.text=a")


def test_a_file_refines_an_option_that_it_does_not_choose(config):
    write("a.yaml", "objective: {beta: 0.3}\nprotocol.window: 8\nmodel.revision: v1")
    found = config("-cn", "a", "objective=dpo", "protocol=lm_eval", "model=gpt2")
    assert (found.objective.beta, found.protocol.window, found.model.revision) == (0.3, 8, "v1")


def test_an_experiment_wins_over_the_primary_config(config):
    own = "model: {path: a/b}\nprecision: bf16\nchunk: small\nseed: 1"
    write("conf/config.yaml", listed("_self_", "experiment: null") + own)
    write("conf/experiment/a.yaml", GLOBAL + "model: gpt2\nprecision: fp16")
    expected = config("model=gpt2", "precision=fp16", "chunk=small", "seed=1")
    assert config("-cp", "conf", "+experiment=a") == expected


def test_groups_of_the_users_own(config):
    write("conf/experiment/june/a.yaml", GLOBAL + "seed: 1")
    write("conf/train/fast.yaml", "lr: 3")
    found = config("-cd", "conf", "+experiment=june/a.yaml", "train=fast")
    assert (found.seed, found.train.lr) == (1, 3)


def test_a_stored_config_repeats_its_run_and_takes_other_options(config):
    typed = ["data.text=${a}, b", "model=gpt2", "task=piqa", "seed=1"]
    write(".hydra/config.yaml", command_line("eval-ppl", *typed, "--cfg", "job").stdout)
    assert config("-cp", ".hydra") == config(*typed, "output.dir=.")
    others = ["data=sample", "protocol=llama_cpp", "task=copa", "model=distilgpt2"]
    assert config("-cp", ".hydra", *others) == config("seed=1", "output.dir=.", *others)


def test_a_repeat_goes_to_its_own_run_and_does_not_start_it_over(config):
    stored = command_line(
        "eval-ppl", "output.dir=sweep", "output.overwrite=true", "--cfg", "job"
    ).stdout
    write("sweep/1/.hydra/config.yaml", stored)
    assert config("-cp", "sweep/1/.hydra") == config("output.dir=sweep/1")
    typed = "output.dir=other", "output.overwrite=true"
    assert config("-cp", "sweep/1/.hydra", *typed) == config(*typed)


@pytest.mark.parametrize(
    "text, option, same",
    [
        ("parallel: {shard_weights: true}", "parallel=sp2", "parallel.shard_weights=true"),
        ("parallel: {sp_degree: 2}", "parallel=fsdp", "parallel.sp_degree=2"),
        ("logger: {tensorboard: true}", "logger=wandb", "logger.tensorboard=true"),
        (
            "protocol: {name: x, window: 32}",
            "protocol=hf_guide",
            "protocol.name=x protocol.window=32",
        ),
    ],
)
def test_a_files_keys_combine_with_an_option_that_they_do_not_contradict(
    config, text, option, same
):
    write("experiment/a.yaml", GLOBAL + text)
    assert config("-cd", ".", "+experiment=a", option) == config(option, *same.split())


def test_a_choice_that_gives_way_gets_a_warning(config, jobs):
    write("a.yaml", "model: {path: a/b, revision: v1}\nprecision: {name: auto}")
    config("-cn", "a", "data=sample", "model=gpt2", "precision=fp32")
    said = "a.yaml: an option that is chosen later replaces its model.path, model.revision."
    assert jobs[-1][1] == [said]


def test_eval_tasks_says_that_it_takes_no_reference(config):
    found = config("task=sample-quiz", "reference=gpt2")
    (said,) = unused_settings(["reference=gpt2"], found, Command.EVAL_TASKS)
    assert said.startswith("reference has no effect in eval-tasks")


def test_values_are_read_as_their_settings_need(config, monkeypatch):
    monkeypatch.setenv("WHICH", "gpt2")
    write(
        "a.yaml",
        "model: ${oc.env:WHICH}\nreference: ${model.path}\n"
        "data: rows-${seed}.jsonl\ndata.name: no\n"
        "output: {dir: 1.10, keep: year}\nlogger.train_tokens: 2e9\ntrain: {valid: {v1.5: 2024}}",
    )
    assert config("-cn", "a") == config(
        "model=gpt2", "reference=gpt2", "data=rows-0.jsonl", "data.name=no", "output.dir=1.10",
        "output.keep=year", "logger.train_tokens=2e9", "train.valid={v1.5:'2024'}",
    )  # fmt: skip


def test_a_file_may_hold_a_sweep(config, jobs):
    params = "{model: 'gpt2,owner/name', +data: a.jsonl, seed: '1,2'}"
    write("a.yaml", f"hydra: {{sweeper: {{params: {params}}}}}")
    write("b.yaml", "defaults: [a]\nhydra.mode: MULTIRUN")
    config("-cn", "b", "seed=3")
    assert [(each.model.path[-4:], each.data.path[0], each.seed) for each, _ in jobs] == [
        ("gpt2", "a", 3),
        ("name", "a", 3),
    ]
    assert "no effect without -m" in command_line("eval-ppl", "-cn", "a").stderr


@pytest.mark.parametrize(
    "text, message",
    [
        ("modle: gpt2", "no setting 'modle'. Did you mean 'model'?"),
        ("train: {lrr: 1}", "Did you mean 'train.lr'?"),
        ("data: {sets: {a: {limt: 1}}}", "Did you mean 'data.sets.a.limit'?"),
        ("model: gtp2", "Did you mean 'gpt2'?"),
        (listed("precision: bf61"), "Did you mean 'bf16'?"),
        ("model: [gpt2, distilgpt2]", "takes one value"),
        ("train: {steps: many}", "train.steps: Value 'many'"),
        ("data.truncate: lfet", "Did you mean 'left'?"),
        ("train.lr: ???", "train.lr is ???"),
        ("output: here", "output holds keys of its own"),
        ("train.lr: 1\ntrain: {lr: 2}", "train.lr is set twice"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("seed: [1", "line 1"),
        ("hydra:", "hydra holds keys of its own"),
        ("model=gpt2", "must hold settings"),
        ("hydra: {run: {dirr: a}}", "hydra.run.dirr"),
        (listed("modle: gpt2"), "modle"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, message):
    write("conf/a.yaml", text)
    outcome = command_line("eval-ppl", "-cn", "conf/a.yaml")
    assert outcome.code == 2 and message in outcome.stderr
    assert outcome.stderr.startswith("Error: conf/a.yaml: ")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("-cd conf +experiment=bare", "make `# @package _global_` its first line"),
        ("-cd conf +experiment=bar", "Did you mean 'bare'?"),
        ("+experiment=bare", "--config-dir FOLDER"),
        ("-cp conf -cn bse", "Did you mean 'base'?"),
        ("-cp conf/base.yaml", "--config-name conf/base.yaml"),
        ("-cp conf/experiment", "has no config.yaml"),
        ("conf/base.yaml", "--config-name conf/base.yaml"),
        ("-cd conf +experiment=bare +experiment=bare", "+experiment=[first,second]"),
        ("-m seed=range(0)", "The sweep has no jobs"),
        ("-cp missing", "no folder missing"),
    ],
)
def test_a_command_line_that_cannot_run_says_why(arguments, message):
    write("conf/experiment/bare.yaml", "model: gpt2")
    write("conf/base.yaml", "seed: 1")
    outcome = command_line("eval-ppl", *arguments.split())
    assert outcome.code == 2 and message in outcome.stderr


def test_a_files_unused_settings_get_warnings(config, jobs):
    train = "train: {lr: 1, steps: 2, epochs: 1, warmup_steps: 3}"
    write("a.yaml", f"data: mine\nobjective: dpo\nchunk: auto\n{train}\nscore.temperature: 2")
    write("data/mine.yaml", "path: a.jsonl\nrevision: v1")
    config("-cn", "a", "train.warmup_steps=4")
    assert sorted(jobs[-1][1]) == [
        "a.yaml: eval-ppl does not use objective, train.lr, train.steps.",
        "data/mine.yaml: data.revision has no effect without hf: data.",
    ]


def test_a_comma_in_a_typed_text_with_a_line_break_makes_no_further_jobs(jobs):
    text = r"Read it, then answer.\n"
    outcome = command_line("eval-tasks", "-m", "task=sample-quiz", f"task.description={text}")
    assert [config.task.description for config, _ in jobs] == ["Read it, then answer.\n"], outcome


def test_a_bad_interpolation_in_a_files_sweep_gets_a_message():
    write("a.yaml", "hydra: {sweeper: {params: {seed: '${absent}'}}}")
    outcome = command_line("eval-ppl", "-m", "-cn", "a")
    assert outcome.code == 2 and "absent" in outcome.stderr
