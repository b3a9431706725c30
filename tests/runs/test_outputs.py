"""An output is deleted only as seqtool wrote it, and its name stands in one place."""

import ast
from pathlib import Path

import pytest

from seqtool.runs import outputs
from seqtool.runtime.files import checksums, write_json


@pytest.fixture
def written(tmp_path):
    """A folder, and the checksums that the record beside it would list."""
    folder = tmp_path / "saved"
    (folder / "config").mkdir(parents=True)
    (folder / "config/settings").write_text("settings")
    (folder / "weights").write_text("12345")
    return folder, checksums(tmp_path, [folder / "config/settings"]) | {"saved/weights": 5}


def test_an_unchanged_folder_is_deleted_whole(written, tmp_path):
    outputs.delete_or_rename(*written)
    assert not list(tmp_path.iterdir())


CHANGES = {
    "an edit": lambda folder: (folder / "config/settings").write_text("settingz"),
    "another size": lambda folder: (folder / "weights").write_text("123456"),
    "a new file": lambda folder: (folder / "config/notes").write_text("mine"),
    "a new folder": lambda folder: (folder / "notes").mkdir(),
    "a link": lambda folder: (folder / "link").symlink_to("weights"),
    "another run's record": lambda folder: write_json(folder / "results.json", {}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_folder_is_only_renamed(written, tmp_path, change):
    folder, listed = written
    CHANGES[change](folder)
    names = sorted(path.name for path in folder.rglob("*"))
    assert not outputs.delete_if_unchanged(folder, listed)
    outputs.delete_or_rename(folder, listed)
    assert not folder.exists()
    assert sorted(path.name for path in (tmp_path / "saved.old").rglob("*")) == names


def test_no_other_module_spells_out_the_name_of_an_output():
    names = {outputs.STARTING_MODELS, *outputs.TABLES.values()}
    for constant, value in vars(outputs).items():
        if constant.isupper() and isinstance(value, str) and Path(value).suffix:
            names.add(value)
    for command in outputs.OUTPUTS.values():
        names.update(filter(None, (command.journal, command.second_page)))

    table = Path(outputs.__file__)
    spelt_out = []
    for module in table.parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(module.read_text(encoding="utf-8"))):
            if module != table and isinstance(node, ast.Constant) and node.value in names:
                spelt_out.append(f"{module}:{node.lineno}: {node.value}")
    assert not spelt_out
