import pytest

from seqtool.config import DataConfig
from seqtool.data.readers import read_rows


@pytest.fixture(scope="session")
def read():
    """The rows at a path, each as its fields or, if it is bad, as its error."""

    def read(path, **settings):
        rows = read_rows(DataConfig(path=str(path), **settings))
        return [row.error or row.fields for row in rows]

    return read


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    """Write text or bytes, unchanged, to a new file of this name."""

    def write(name, content):
        path = tmp_path_factory.mktemp("source", numbered=True) / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
