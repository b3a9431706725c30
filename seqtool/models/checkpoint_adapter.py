# LEGACY
from seqtool.models.adapter import lora_settings  # noqa
