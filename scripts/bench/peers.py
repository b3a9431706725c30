"""The scoring peers: three that run transformers' PyTorch model, and the inference engines."""

from __future__ import annotations

from pathlib import Path

from scripts.bench.inputs import fetch_model
from scripts.bench.markdown import progress
from scripts.bench.processes import Worker, convert_model

PYTORCH_PEERS = ("transformers", "lm-eval", "minicons")
# A stream runs one batch at a time. OpenVINO is faster on long rows with one stream for all the
# threads, and on short rows with one for each. CTranslate2 is at its best with one for each.
ENGINES = ("openvino", "openvino-streams", "ctranslate2")


class Peers:
    """Starts peers. A model is converted once for each engine, into `folder`."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder = folder
        self._threads = threads

    def start(self, name: str, model: str, *, one_row: bool = False) -> Worker:
        """With `one_row`, an engine gives all its threads to one stream."""
        if name not in ENGINES:
            return Worker(name, model=model)
        engine = name.removesuffix("-streams")
        streams = 1 if one_row or name == "openvino" else self._threads
        converted = self._converted(engine, model)
        worker = Worker(engine, model=str(converted), threads=self._threads, streams=streams)
        worker.name = name
        worker.streams = streams
        return worker

    def _converted(self, engine: str, model: str) -> Path:
        folder = self._folder / engine / model
        if not folder.exists():
            progress(f"converting {model} for {engine}")
            fetch_model(model)
            folder.mkdir(parents=True)
            convert_model(engine, model, folder)
        return folder
