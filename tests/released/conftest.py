import shutil
from contextlib import chdir

import pytest

from tests.released.surface import RELEASES, read, succeed


@pytest.fixture(scope="session", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The stored files. They are only read: commands run in a copy."""
    return request.param


@pytest.fixture
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy", symlinks=True))


@pytest.fixture(scope="session")
def today(release, tmp_path_factory):
    """What today's code makes of the release's inputs and command lines, laid out alike."""
    folder = tmp_path_factory.mktemp("today") / release.name
    shutil.copytree(release, folder, ignore=shutil.ignore_patterns("finished", "stopped"))
    with chdir(folder):
        for name, command in read(release / "runs.json")["finished"].items():
            succeed(*command.split(), f"output.dir=finished/{name}")
    return folder
