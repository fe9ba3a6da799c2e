"""Puts a sweep's results into words."""

from collections import Counter, defaultdict

from support.sweeps.verdicts import HOLDS, VERDICTS


def line(result):
    """Describe one cell, by the arguments that run it alone."""
    sample = "" if result.sample is None else f" --sample {result.sample}"
    cell = f"{result.name}{sample} --variant {result.variant} --precision {result.precision}"
    return f"{result.verdict.upper()}  {cell}  {result.reason[:240]}".rstrip()


def table(results):
    """Count the verdicts of each variant and precision, and the cells whose model had weights in 16 bits."""
    columns, counts = [*VERDICTS, "had weights", "had half weights"], defaultdict(Counter)
    for result in results:
        for row in (result.variant, result.precision), ("all", ""):
            counts[row][result.verdict] += 1
            counts[row]["had weights"] += result.has_weights
            counts[row]["had half weights"] += result.has_half_weights
    keys = sorted(counts, key=lambda key: (key[0] == "all", key))
    rows = [["variant", "precision", *columns], *([*key, *(str(counts[key][c]) for c in columns)] for key in keys)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = [str.ljust] * 2 + [str.rjust] * len(columns)
    lines = ["  ".join(pad(*pair) for pad, *pair in zip(aligned, row, widths, strict=True)) for row in rows]
    names, held = {one.name for one in results}, {one.name for one in results if one.verdict == HOLDS}
    return "\n".join([*lines, f"Of {len(names)} names, {len(held)} hold in at least one cell."])
