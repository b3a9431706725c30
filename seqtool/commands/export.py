"""`seqtool export`: write a checkpoint, an adapter or a model as a folder for other tools."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from seqtool.config import Config
from seqtool.data.tokenize.vocabulary import load_vocabulary
from seqtool.messages import say, warn
from seqtool.models.resolve import identify_model, resolve_model
from seqtool.prepare.job import Job
from seqtool.report.console import print_opening
from seqtool.report.console.render import print_views
from seqtool.report.export import already_exported_views, export_views
from seqtool.runs.outputs import EXPORT_RECORD
from seqtool.runs.record import RunRecord
from seqtool.training.export import (
    Export,
    check_base,
    check_folder,
    holds_same_weights,
    holds_source_files,
    write_export,
)


def run(config: Config, job: Job) -> int:
    job.world.on_main(partial(_export, config, job))  # There is no work for other ranks.
    return 0


def _export(config: Config, job: Job) -> None:
    # An exported adapter records how it was trained, so no setting may change that.
    source = resolve_model(replace(config.model, quantize=None), hub=job.hub)
    export = Export(config, source, job.folder, config.output.overwrite)
    check_base(export)
    stored = None
    if not export.overwrite:
        stored = RunRecord.find(job.folder / EXPORT_RECORD)
    if stored is not None:
        export = replace(export, source=identify_model(source, config.seed))
        if not holds_same_weights(stored, export):
            stored = None
    if stored is None:
        check_folder(export)

    vocabulary = load_vocabulary(source)
    if stored is not None:
        if holds_source_files(stored, export, vocabulary, job.hub):
            print_views(already_exported_views(job.folder))
            return
        say(
            f"An earlier release changed the config or tokenizer in {job.folder}. "
            "It is written again."
        )
        export = replace(export, overwrite=True)
        check_folder(export)

    if config.export.merge and source.adapter is None:
        warn(f"Warning: export.merge has no effect, as {source.path} has no adapter.")
    print_opening(_opening(export))
    if export.source.fingerprint is None:  # Hashing may take minutes, so the refusals come first.
        export = replace(export, source=identify_model(source, config.seed))
    record = write_export(export, vocabulary, job.hub)

    if vocabulary.tokenizer is None:
        warn("The model has no tokenizer to export. model.tokenizer names one.")
    rounding = None
    if record.content["effect_left"] is not None:
        rounding = export.rounding_in_words(record.content["effect_left"])
    print_views(export_views(record, job.folder, source.adapter is not None, rounding))


def _opening(export: Export) -> dict[str, str]:
    """Say what is exported, for the terminal's first lines."""
    source = export.source
    lines = {"model": source.path}
    if source.adapter is not None:
        lines["adapter"] = source.adapter.path
    if source.quantize and export.is_merged:
        lines["model"] += f", unquantised (the adapter learnt on it in {source.quantize})"
    return lines
