"""Draws the HTML report: inline SVG, no scripts, and nothing fetched."""

import itertools
import math
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

from precision_plugin._core.stats import Spike

LOWEST, HIGHEST = -40, 20  # the lowest and highest exponents of two that a histogram covers
# The exponents of two below which float16 rounds to zero, from which it has full precision, and at which it overflows.
_FLUSHED, _NORMAL, _TOP = -25, -14, 16
_COLOURS = ("#1f5fa8", "#c2571a", "#2c8a4b", "#8a3fa0", "#7a6a00", "#00808a")
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
svg { display: block; width: 100%; height: auto } text { font-size: 12px; fill: #4a5568 }
table { border-collapse: collapse; width: 100% } td, th { padding: .15rem .5rem; text-align: right }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere } th { vertical-align: bottom }
tr { border-bottom: 1px solid #e2e8f0 } .plot { width: 52% } .bad { color: #b3261e; font-weight: 600 }
.fault { background: #fdecea; padding: .75rem; border-left: 4px solid #b3261e }
.healthy { background: #e8f5ec; padding: .75rem; border-left: 4px solid #2c8a4b } pre { white-space: pre-wrap }
"""


class Point(NamedTuple):
    batch: int
    scales: dict[str, float]
    skipped: int


@dataclass
class Layer:
    """A histogram of one layer's scaled gradients, with one count for each power of two."""

    counts: list[int] = field(default_factory=lambda: [0] * (HIGHEST - LOWEST + 1))
    zeros: int = 0

    def add(self, counts: list[int], zeros: int) -> None:
        self.counts = [a + b for a, b in zip(self.counts, counts, strict=True)]
        self.zeros += zeros

    def share_below(self, power: int) -> float:
        return (self.zeros + sum(self.counts[: power - LOWEST])) / max(1, self.zeros + sum(self.counts))

    def is_underflowing(self) -> bool:
        """Return whether most of the nonzero values lie below float16's normal range, where they lose precision."""
        return sum(self.counts[: _NORMAL - LOWEST]) > sum(self.counts) / 2


def _round_step(span: float, parts: int) -> int:
    """Return the smallest step out of 1, 2, 5, 10, 20 and so on that covers `span` in at most `parts` steps."""
    steps = (int(n * 10**power) for power in itertools.count() for n in (1, 2, 5))
    return next(step for step in steps if step * parts >= span)


def _chart(series: dict[str, list[tuple[int, float]]], last: int, logarithmic: bool) -> str:
    values = [math.log2(y) if logarithmic else y for line in series.values() for _, y in line]
    low = math.floor(min(values)) - 1 if logarithmic else 0
    step = _round_step(max(values) + logarithmic - low, 4)
    low -= low % step
    parts_high = max(1, math.ceil((max(values) + logarithmic - low) / step))

    def place(batch: float, value: float) -> tuple[float, float]:
        return 60 + 820 * batch / max(1, last), 150 - 140 * (value - low) / (parts_high * step)

    parts = []
    for value in range(low, low + parts_high * step + 1, step):
        y = place(0, value)[1]
        label = f'2<tspan dy="-5" font-size="10">{value}</tspan>' if logarithmic else value
        parts.append(
            f'<path d="M60 {y}H880" stroke="#e2e8f0"/><text x="52" y="{y + 4}" text-anchor="end">{label}</text>'
        )
    for batch in range(0, last + 1, _round_step(last, 8)):
        parts.append(f'<text x="{place(batch, 0)[0]}" y="168" text-anchor="middle">{batch}</text>')
    parts.append('<text x="470" y="186" text-anchor="middle">batch</text>')
    for index, line in enumerate(series.values()):
        corners = [place(batch, math.log2(y) if logarithmic else y) for batch, y in line]
        path = "M{:.1f} {:.1f}".format(*corners[0]) + "".join(f"H{x:.1f}V{y:.1f}" for x, y in corners[1:])
        parts.append(f'<path d="{path}" fill="none" stroke-width="2" stroke="{_COLOURS[index % len(_COLOURS)]}"/>')
    return f'<svg viewBox="0 0 900 192" role="img">{"".join(parts)}</svg>'


def _x(power: int) -> int:
    return 8 * (power - LOWEST)


def _row(name: str, layer: Layer) -> str:
    zones = ((LOWEST, _FLUSHED, "#fdecea"), (_FLUSHED, _NORMAL, "#fff4d6"), (_TOP, HIGHEST + 1, "#fdecea"))
    parts = [f'<rect x="{_x(a)}" width="{_x(b) - _x(a)}" height="28" fill="{colour}"/>' for a, b, colour in zones]
    tallest = max(*layer.counts, 1)
    for power, count in enumerate(layer.counts, LOWEST):
        if count:
            height = 1 + 26 * count / tallest
            parts.append(
                f'<rect x="{_x(power)}" y="{28 - height:.1f}" width="7" height="{height:.1f}" fill="#1f5fa8"/>'
            )
    lost = layer.share_below(_FLUSHED)
    return (
        f'<tr><td>{escape(name)}</td><td><svg viewBox="0 0 {_x(HIGHEST + 1)} 28">{"".join(parts)}</svg></td>'
        f'<td class="{"bad" if lost > 0.5 else ""}">{lost:.1%}</td>'
        f"<td>{layer.share_below(_NORMAL) - lost:.1%}</td></tr>"
    )


def _spike_table(spikes: list[tuple[int, Spike]]) -> str:
    rows = "".join(
        f"<tr><td>{escape(spike.module)}</td><td>{batch}</td><td>{spike.norm:.3g}</td><td>{spike.usual:.3g}</td></tr>"
        for batch, spike in spikes
    )
    head = "<tr><th>module that gave most</th><th>batch</th><th>gradient norm</th><th>usual norm</th></tr>"
    return f"<h2>Spikes that were skipped</h2><table>{head}{rows}</table>" if spikes else ""


def render(
    title: str,
    faults: list[str],
    audit: str,
    points: list[Point],
    spikes: list[tuple[int, Spike]],
    layers: dict[str, Layer],
) -> str:
    checked = (
        "and the audit found no lost accuracy."
        if audit
        else "and none of the gradients is too small. To check accuracy too, add PrecisionAudit()."
    )
    verdict = "".join(f'<p class="fault">{escape(fault)}</p>' for fault in faults)
    verdict = verdict or f'<p class="healthy"><b>Healthy.</b> Few or no steps were skipped, {checked}</p>'
    last = points[-1]
    scales = {name: [(p.batch, p.scales[name]) for p in points if name in p.scales] for name in last.scales}
    legend = ", ".join(
        f'<b style="color:{_COLOURS[index % len(_COLOURS)]}">loss_id={escape(name)}</b> ends at {scale:g}'
        for index, (name, scale) in enumerate(last.scales.items())
    )
    marks = ((_FLUSHED, "3e-8"), (_NORMAL, "6e-5"), (0, "1"), (_TOP, "65504"))
    axis = "".join(f'<text x="{_x(power)}" y="12" text-anchor="middle">{label}</text>' for power, label in marks)
    return f"""<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1>
{verdict}
{f"<h2>Audit of the first batch</h2><pre>{escape(audit)}</pre>" if audit else ""}
<h2>Loss scale</h2><p>{legend}.</p>{_chart(scales, last.batch, True)}
<h2>Skipped steps</h2><p>{last.skipped} in {last.batch} batches.</p>
{_chart({"skipped": [(p.batch, p.skipped) for p in points]}, last.batch, False)}
{_spike_table(spikes)}
<h2>Gradients against float16's range</h2>
<p>Each layer's weight gradients, times the loss scale (the lowest, if there are several). In red, float16 gives
zero or infinity; in yellow, it loses digits. A value that has underflowed cannot be told from a true zero, such
as a ReLU leaves, so the share counts both.</p>
<table><tr><th>layer</th><th class="plot"><svg viewBox="0 0 {_x(HIGHEST + 1)} 16">{axis}</svg></th>
<th>zero or underflow</th><th>loses digits</th></tr>
{"".join(_row(name, layer) for name, layer in layers.items())}</table></html>
"""
