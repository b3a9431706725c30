"""The adapter drives Hydra, and is the one place for Hydra's and OmegaConf's private names.

It is written for Hydra 1.3 and OmegaConf 2.3, which pyproject.toml pins, and should change only
with them. Rules about settings belong outside it. Importing or calling a renamed name raises by
itself, and user_files.py checks the names that it overrides or assigns.
"""

from seqtool.cli.hydra_adapter.composed import Composed, HydraJob, JobRequest, typed_config
from seqtool.cli.hydra_adapter.session import SWEEP_RECORD, HydraSession, hydra_session

__all__ = [
    "SWEEP_RECORD",
    "Composed",
    "HydraJob",
    "HydraSession",
    "JobRequest",
    "hydra_session",
    "typed_config",
]
