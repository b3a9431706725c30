"""Made-up lines of metrics.jsonl."""


def validation(name="held", **figures):
    """Each figure with its interval. As in a real line, `nll` shows where the set's name ends."""
    return {f"valid/{name}/nll": 1.0} | {
        f"valid/{name}/{key.replace('__', '/')}{end}": value + shift
        for key, value in figures.items()
        for end, shift in (("", 0), ("_lower_95", -0.125), ("_upper_95", 0.25))
    }


def step(number, **more):
    line = {"step": number, "loss": 0.1 * number, "lr": 2e-5, "epoch": 0.5 * number}
    return line | {"examples": 2, "tokens": 10, "seconds": 0.5, **more}
