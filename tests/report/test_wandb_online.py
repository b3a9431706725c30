"""wandb in its online mode, against a stand-in on loopback."""

import pytest

from seqtool.config import LoggerConfig
from seqtool.errors import DataError
from seqtool.report import trackers
from seqtool.report.trackers import Trackers
from tests import field, mock_wandb
from tests.cli import seqtool

NAMED = LoggerConfig(wandb=True, name="my run")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import wandb

    home = tmp_path_factory.mktemp("wandb")
    with mock_wandb.serving() as server, pytest.MonkeyPatch.context() as patch:
        settings = {"MODE": "online", "BASE_URL": server.url, "API_KEY": "0" * 40}
        settings |= {"CONFIG_DIR": home, "CACHE_DIR": home, "DATA_DIR": home}
        wandb.teardown()  # wandb reads the environment when it sets itself up
        for key, value in settings.items():
            patch.setenv(f"WANDB_{key}", str(value))
        yield server
        wandb.teardown()


@pytest.fixture(autouse=True)
def as_new(server):
    server.deleted, server.is_down, server.asked_ids, server.exit_codes = set(), False, [], {}


def log_point(folder):
    with Trackers(NAMED, folder, {}) as tracked:
        tracked.log({"loss": 1.0}, 1)


@pytest.mark.parametrize(("error", "code"), [(DataError("a bad record"), 2), (MemoryError(), 1)])
def test_a_failed_run_ends_with_its_exit_code(server, tmp_path, error, code):
    with pytest.raises(type(error)), Trackers(NAMED, tmp_path, {}):
        raise error
    assert list(server.exit_codes.values()) == [code]


def test_a_deleted_runs_name_gets_a_new_id_and_keeps_it(server, tmp_path, monkeypatch):
    log_point(tmp_path)
    (first,) = server.deleted = set(server.exit_codes)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "5")
    log_point(tmp_path)
    (second,) = set(server.exit_codes) - {first}
    assert server.exit_codes == {first: 0, second: 0}
    server.asked_ids.clear()
    log_point(tmp_path / "elsewhere")
    assert set(server.asked_ids) - {None} == {second}


def test_the_model_is_written_before_a_wait_that_has_a_limit(server, tmp_path, monkeypatch):
    server.is_down = True
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    written, close = [], trackers._Wandb.close

    def watched(tracker, exit_code):
        written.append((tmp_path / "model/model.safetensors").exists())
        close(tracker, exit_code)

    monkeypatch.setattr(trackers._Wandb, "close", watched)
    settings = f"model={field.models() / 'base'}", "logger=wandb", f"output.dir={tmp_path}"
    outcome = seqtool("train", f"+data={field.DOCS}", *settings)
    assert outcome.code == 0 and written == [True], outcome.stderr
    assert "wandb sync" in outcome.stderr


def test_a_users_file_under_the_name_of_wandbs_link_is_kept(tmp_path):
    log = tmp_path / "wandb/debug.log"
    log.parent.mkdir()
    log.write_text("mine")
    log_point(tmp_path)
    assert log.read_text() == "mine"
