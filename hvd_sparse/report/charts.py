"""Draws a step's stages as stacked bars, in inline SVG."""

from collections.abc import Sequence
from html import escape

from hvd_sparse.reducer.stages import STAGES
from hvd_sparse.report.reading import Step
from hvd_sparse.report.summary import mean_step

# Cool colours are for the model's own work, and warm ones for hvd_sparse's.
_PALETTE = ("#9ecae1", "#4292c6", "#fdd049", "#d7301f", "#fd8d3c", "#a1d99b", "#31a354", "#969696")
COLOURS = dict(zip(STAGES, _PALETTE, strict=True))
_WIDTH = 880
_HEIGHT = 240
_LEFT = 64
_TOP = 10
_BOTTOM = 36
_MOST_BARS = 96
_MOST_LABELS = 12
_WIDEST_BAR = 110


def bars(steps: Sequence[Step], labels: Sequence[int], axis: str) -> str:
    """Draw steps as stacked bars. With too many, a bar is a mean, under its first step's label."""
    steps_a_bar = -(-len(steps) // _MOST_BARS)
    means = [mean_step(steps[i : i + steps_a_bar]) for i in range(0, len(steps), steps_a_bar)]
    top = max(step.total for step in means)
    floor = _HEIGHT - _BOTTOM
    scale = (floor - _TOP) / top
    pitch = min((_WIDTH - _LEFT) / len(means), _WIDEST_BAR)
    parts = []
    for tick in range(5):
        y = floor - tick / 4 * top * scale
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>')
        parts.append(_text(_LEFT - 6, y + 4, _duration(tick / 4 * top), "end"))
    for index, (step, label) in enumerate(zip(means, labels[::steps_a_bar], strict=True)):
        x = _LEFT + index * pitch
        y = float(floor)
        for stage, seconds in step.stages.items():
            y -= seconds * scale
            parts.append(
                f'<rect x="{x + 0.07 * pitch:.1f}" y="{y:.1f}" width="{0.86 * pitch:.1f}"'
                f' height="{seconds * scale:.1f}" fill="{COLOURS[stage]}">'
                f"<title>{escape(axis)} {label}, {stage}: {1e3 * seconds:.2f} ms</title></rect>"
            )
        if index % -(-len(means) // _MOST_LABELS) == 0:
            parts.append(_text(x + pitch / 2, floor + 15, str(label), "middle"))
    parts.append(_text(_LEFT + pitch * len(means) / 2, _HEIGHT - 4, axis, "middle"))
    about = f'role="img" aria-label="Stages by {escape(axis)}"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {about}>{"".join(parts)}</svg>'


def _duration(seconds: float) -> str:
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.999 else f"{seconds:.3g} s"


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
