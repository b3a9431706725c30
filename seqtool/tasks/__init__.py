"""Benchmarks: from a task's definition to requests for the engine, and from scores to accuracies.

    definitions -> items (with shots) -> encoder -> the scoring pipeline -> evaluate

Where there is a choice, the rule is lm-eval's, so that figures can stand beside published ones.
"""
