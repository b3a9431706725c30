import json
import resource
import signal

import pytest

from seqtool.runtime.jsonl import append_jsonl
from tests.cli import read_jsonl
from tests.ranks import in_ranks


def test_it_makes_folders_and_writes_utf8(tmp_path):
    path = tmp_path / "new" / "rows.jsonl"
    append_jsonl(str(path), [{"a": "é"}])
    append_jsonl(path, iter([{"a": "\ud800"}]))
    assert path.read_bytes() == '{"a": "é"}\n{"a": "\\ud800"}\n'.encode()


@pytest.mark.parametrize("rows", [[{}, {"a": float("nan")}], [{}, {"a": object()}], {"a": 1}])
def test_one_bad_row_stops_all(tmp_path, rows):
    path = tmp_path / "rows.jsonl"
    append_jsonl(path, [{"a": 0}])
    with pytest.raises((ValueError, TypeError)):
        append_jsonl(path, rows)
    assert read_jsonl(path) == [{"a": 0}]


@pytest.mark.parametrize("whole", [[], [{"a": 0}]])
@pytest.mark.parametrize("torn", [b'{"a": ', b'{"a": "\xc3', b'["' + b"x" * 200_000], ids=len)
def test_a_torn_last_line_is_removed_with_a_warning(tmp_path, whole, torn):
    path = tmp_path / "rows.jsonl"
    path.write_bytes("".join(json.dumps(row) + "\n" for row in whole).encode() + torn)
    with pytest.warns(UserWarning, match=f"torn last line of {len(torn)} bytes"):
        append_jsonl(path, [{"a": 1}])
    assert read_jsonl(path) == [*whole, {"a": 1}]


def test_a_last_line_that_only_lacks_its_newline_is_kept(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"a": 0}')
    append_jsonl(path, [{"a": 1}])
    assert read_jsonl(path) == [{"a": 0}, {"a": 1}]


def _append_past_a_size_limit(_rank, path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with pytest.raises(OSError):
        append_jsonl(path, [{"a": "x" * 1000}] * 10)


def test_a_write_that_fails_midway_leaves_no_rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    append_jsonl(path, [{"a": 0}])
    in_ranks(1, _append_past_a_size_limit, path)
    assert read_jsonl(path) == [{"a": 0}]


def _append_often(rank, path):
    for call in range(10):
        append_jsonl(path, [[rank, call, row, str(rank) * 30_000] for row in range(3)])


def test_eight_processes_lose_and_tear_no_line(tmp_path):
    path = tmp_path / "rows.jsonl"
    in_ranks(8, _append_often, path)
    rows = read_jsonl(path)
    assert sorted(rows) == [
        [rank, call, row, str(rank) * 30_000]
        for rank in range(8)
        for call in range(10)
        for row in range(3)
    ]
    assert [row[2] for row in rows] == [0, 1, 2] * 80
