"""What people see: each command's report as views, the renderers, progress and the trackers.

Nothing that a run stores is computed here.
"""
