"""The manual's commands compose, its Python runs, its links resolve, and it names every key."""

import re
import shlex
from pathlib import Path

import pytest

import seqtool as package
from seqtool.cli.help import overview
from seqtool.cli.overrides import all_keys
from seqtool.config import Config
from tests.cli import seqtool

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
COMMAND = re.compile(
    r"\bseqtool ((?:eval-ppl|score-logprobs|collate-check|train) [^`\n|]*=[^`\n|]*)"
)


@pytest.mark.parametrize(
    "command", sorted(set(COMMAND.findall(f"{MANUAL}\n{overview()}".replace("\\\n", " "))))
)
def test_a_command_composes(command):
    arguments = shlex.split(re.sub(r"\$\w+", "1", command), comments=True)
    if "-m" in arguments:  # the sweep's last job
        arguments = [a if "[" in a else re.sub("=.*,", "=", a) for a in arguments if a != "-m"]
    outcome = seqtool(*arguments, "--cfg", "job")
    assert outcome.code == 0, outcome.stderr


def test_the_python_examples_run(capsys):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/python.md"], re.DOTALL)
    for block in blocks:
        exec(block, {})
    assert len(blocks) == 2 and len(capsys.readouterr().out.splitlines()) == 2


def test_links_resolve():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            linked = (page.parent / target).resolve() if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_every_key_page_and_public_name_is_in_the_manual():
    keys = [k for k in all_keys(Config()) if not k.startswith(("reference.", "data.columns."))]
    keys = [key for key in keys if not key.endswith(".name") or key.startswith(("data", "logger"))]
    assert [name for name in (*keys, *package.__all__) if name not in MANUAL] == []
    readme = PAGES[ROOT / "README.md"]
    assert [p.name for p in PAGES if p.parent != ROOT and f"docs/{p.name}" not in readme] == []
