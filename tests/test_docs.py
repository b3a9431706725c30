"""The manual's commands are valid, its Python runs, its links resolve, and it names every key."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

import seqtool as package
from scripts import reference
from seqtool.cli.help import command_help, overview
from seqtool.config import USUAL_KEPT, USUAL_SAVE_EVERY, Config, ModelConfig, ObjectiveConfig
from seqtool.config.descriptions import descriptions
from seqtool.config.fields import Command, all_settings
from seqtool.data.readers.sources import Sources
from seqtool.errors import ConfigError
from seqtool.models import resolve
from seqtool.runtime.world import World
from seqtool.training.objective_config import load_objective
from tests import field, models
from tests.cli import command_line, seqtool

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
MANUAL = "\n".join(text for page, text in PAGES.items() if page.name != "CHANGELOG.md")
COMMAND = re.compile(
    r"\bseqtool ((?:eval-ppl|eval-tasks|score-logprobs|collate-check|train|export) "
    r"[^`\n|]*=(?:<\|\w+\|>|[^`\n|])*|(?:compare|select) [^`\n|]+)"
)
VALIDATED = "The command has passed its checks."
# At each of these, a command has checked its settings and turns to its files or its folder.
END_OF_CHECKS = [
    "seqtool.commands.collate_check.lock_run_dir",
    "seqtool.commands.compare.find_runs",
    "seqtool.commands.export.check_folder",
    "seqtool.commands.select.refuse_existing",
    "seqtool.prepare.collate_check.check_writable",
    "seqtool.prepare.inputs.ItemReader",
    "seqtool.prepare.scoring.lock_run_dir",
    "seqtool.training.run.lock_run_dir",
]


def block_of(page, language):
    return re.search(rf"```{language}\n(.*?)```", PAGES[ROOT / f"docs/{page}.md"], re.DOTALL)[1]


@pytest.fixture
def validate(monkeypatch, tmp_path):
    """Runs a command's checks, but for those that need the manual's made-up files and ranks."""

    def stop(*_):
        raise ConfigError(VALIDATED)

    for target in END_OF_CHECKS:
        monkeypatch.setattr(target, stop)
    # A tiny model stands in for each model, and no data is opened.
    tiny = resolve.resolve_model(ModelConfig(str(field.models() / "base")))
    for module in ("seqtool.models.resolve", "seqtool.commands.export"):
        monkeypatch.setattr(f"{module}.resolve_model", lambda *_, **__: tiny)
    for step in ("open", "pin"):
        monkeypatch.setattr(Sources, step, lambda self, data, *_: self._resolved(data))
    for module in ("seqtool.prepare.inputs", "seqtool.prepare.collate_check"):
        monkeypatch.setattr(f"{module}.read_rows", lambda *_: iter([]))
    monkeypatch.setattr("seqtool.prepare.inputs.check_word_rows", lambda *_: None)
    monkeypatch.setattr("seqtool.prepare.inputs._first_rows_lack", lambda *_: False)
    monkeypatch.setattr(World, "check_degree", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unlikelihood.py").write_text(block_of("custom-objectives", "python"))
    (tmp_path / "copy.gguf").touch()
    (tmp_path / "conf/experiment").mkdir(parents=True)
    experiment = re.search("```yaml\n(# @package.*?)```", PAGES[ROOT / "docs/config.md"], re.DOTALL)
    (tmp_path / "conf/experiment/trial.yaml").write_text(experiment[1])

    def run(command):
        arguments = shlex.split(re.sub(r"\$\w+", "1", command), comments=True)
        if "-m" in arguments:  # the sweep's last job
            arguments = [a if "[" in a else re.sub("=.*,", "=", a) for a in arguments if a != "-m"]
            arguments = [a.replace("*", "step-1") if a[:5] == "model" else a for a in arguments]
        local = [a for a in arguments if not a.startswith("hydra") and a not in ("--cfg", "job")]
        if local != arguments:  # what cannot run here must still compose
            composed = command_line(*arguments, *([] if "--cfg" in arguments else ["--cfg", "job"]))
            assert composed.code == 0, composed.stderr
        said = seqtool(*local).stderr
        # A warning, as of a setting without effect, counts against the command too.
        return None if said == f"Error: {VALIDATED}\n" else said

    return run


@pytest.mark.parametrize(
    "command", sorted(set(COMMAND.findall(f"{MANUAL}\n{overview()}".replace("\\\n", " "))))
)
def test_a_command_is_valid(command, validate):
    assert validate(command) is None


def test_a_command_that_composes_can_still_be_invalid(validate):
    assert "must be at least 1" in validate("train +data=a.jsonl train.steps=0")
    assert "LoRA is off" in validate("train +data=a.jsonl train.lora.alpha=8")
    assert "does not use train.lr" in validate("export model=gpt2 train.lr=1")
    assert "unrecognized arguments: --pages" in validate("compare a b --pages")


def test_the_python_examples_run(capsys):
    # TRL imports this module, which prints a line of its own the first time.
    import transformers.integrations.integration_utils  # noqa: F401

    capsys.readouterr()
    blocks = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/python.md"], re.DOTALL)
    for block in blocks:
        exec(block, {})
    assert len(blocks) == 4 and len(capsys.readouterr().out.splitlines()) == 2


def test_the_example_of_an_objective_learns_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("unlikelihood.py").write_text(block_of("custom-objectives", "python"))
    Path("replies.jsonl").write_text(block_of("custom-objectives", "json"))
    command = shlex.split(block_of("custom-objectives", "sh"))[1:]
    outcome = seqtool(*command, "train.valid.own=replies.jsonl", "output.dir=run")
    assert outcome.code == 0, outcome.stderr
    record = json.loads(Path("run/train.json").read_text())
    after = record["result"]["valid"]["own"]
    assert after["objective_loss"] < record["initial"]["valid/own/objective_loss"]
    assert 0 < after["bad_probability"] < 1


def test_the_on_policy_example_runs(tmp_path):
    from scripts import on_policy

    folder = tmp_path / "model"
    models.tiny("gpt2", vocab_size=50257).save_pretrained(folder)
    models.tokenizer(models.GPT2).save_pretrained(folder)
    rewards = on_policy.main(str(folder), 4, 0.05)
    assert rewards[-1] > rewards[0]


def test_links_resolve():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            linked = (page.parent / target).resolve() if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_every_page_is_in_the_index_and_every_public_name_in_the_manual():
    assert [name for name in package.__all__ if name not in MANUAL] == []
    index = ROOT / "docs/README.md"
    pages = [page.name for page in PAGES if page.parent != ROOT and page != index]
    assert [name for name in pages if f"({name})" not in PAGES[index]] == []
    assert "(docs/README.md)" in PAGES[ROOT / "README.md"]


def test_the_reference_is_what_the_fields_say():
    assert PAGES[reference.PAGE] == reference.page(), "Run `make reference`."


def test_the_reference_has_every_key_with_its_choices():
    rows = dict(re.findall(r"^`(\S+)` \| (.*)", PAGES[reference.PAGE], re.MULTILINE))
    for key, _, declared in all_settings(Config()):
        section, _, name = key.rpartition(".")
        if section == "reference":  # It has the model's keys and a precision.
            assert f"model.{name}" in rows or key in rows
        elif section == "data.columns":
            assert key in rows or f"`{name}`" in rows["data.columns.*"]
        else:
            assert all(f"`{choice}`" in rows[key] for choice in declared.get("choices", [])), key
            assert rows[key].endswith((".", ".*")), key


def test_the_reference_has_the_defaults_that_a_command_starts_from():
    defaults = {entry.key: entry.default for entry in descriptions()}
    composed = yaml.safe_load(command_line("train", "--cfg", "job").stdout)
    for key, default in defaults.items():
        if key.endswith(".*"):
            continue
        value = composed
        for name in key.split("."):
            value = value[name]
        if value not in (None, [], {}):
            assert yaml.load(default.strip("`"), yaml.BaseLoader) == as_text(value), key
    assert defaults["train.save_every"].endswith(f" {USUAL_SAVE_EVERY}")
    assert defaults["train.keep_checkpoints"].endswith(f" {USUAL_KEPT}")
    for name in ("DPO", "SimPO", "GRPO"):
        objective = load_objective(ObjectiveConfig(name.lower()))
        assert f"{name} {objective.beta:g}," in defaults["objective.beta"] + ","
        assert objective.default_lr == 1e-6
    assert package.Objective.default_lr == 2e-5
    assert defaults["train.lr"].startswith("2e-5, or 1e-6 for DPO, SimPO and GRPO")


def as_text(value):
    return yaml.load(yaml.safe_dump(value), yaml.BaseLoader)


@pytest.mark.parametrize(
    "key, note",
    [
        ("train.epochs", "*Also collate-check.*"),
        ("data.truncate", "*Not eval-tasks.*"),
        ("data.columns.weight", "*Only collate-check and train.*"),
    ],
)
def test_the_reference_notes_a_key_whose_commands_differ_from_its_section(key, note):
    assert re.search(f"^`{key}` .*", reference.page(), re.MULTILINE)[0].endswith(note)


@pytest.mark.parametrize("command", Command)
def test_help_explains_the_keys_of_its_command_and_no_others(command):
    shown = " ".join(command_help(str(command)).split())
    for entry in descriptions():
        row = f" {entry.key} {entry.meaning}"
        if entry.default:
            row += f" [default: {entry.default}]"
        assert (row.replace("`", "") in shown) == (command in entry.used_by), entry.key
