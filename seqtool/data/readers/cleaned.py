"""Going: these are in runs/outputs.py."""

from seqtool.runs.outputs import CleanFiles, clean_files, image_folder, is_cleaned

__all__ = ["CleanFiles", "clean_files", "image_folder", "is_cleaned"]
