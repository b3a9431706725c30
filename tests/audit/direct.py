"""Run collate-check on command-line settings."""

from tests.cli import seqtool


def collate_check(*settings):
    return seqtool("collate-check", *settings)
