"""The manual's commands are valid, its Python runs, its links resolve, and it names every key."""

import json
import re
import shlex
from pathlib import Path

import pytest

import seqtool as package
from seqtool.cli.help import overview
from seqtool.cli.values import KEYS
from seqtool.config import ModelConfig
from seqtool.data.readers.sources import Sources
from seqtool.errors import ConfigError
from seqtool.models import resolve
from seqtool.runtime.world import World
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


def test_every_key_page_and_public_name_is_in_the_manual():
    keys = [k for k in KEYS if not k.startswith(("reference.", "data.columns."))]
    keys = [key for key in keys if not key.endswith(".name") or key.startswith(("data", "logger"))]
    assert [name for name in (*keys, *package.__all__) if name not in MANUAL] == []
    readme = PAGES[ROOT / "README.md"]
    assert [p.name for p in PAGES if p.parent != ROOT and f"docs/{p.name}" not in readme] == []
