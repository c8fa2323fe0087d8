"""The few shapes that the charts are made of."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from html import escape

_LABEL_WIDTH, _BAR_WIDTH, _VALUE_WIDTH, _ROW_HEIGHT = 170, 420, 90, 20


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str, width: float = 1, dashes: str = "none") -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"'
    return f'<polyline points="{path}" {style}/>'


def picture(width: float, height: float, parts: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def bars(panels: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    """A bar for each contender's median seconds, and a thin line for their range."""
    parts, y = [], 0
    for title, seconds in panels.items():
        y += 2 * _ROW_HEIGHT
        parts.append(f'<g font-weight="bold">{text(_LABEL_WIDTH, y, title, "start")}</g>')
        scale = _BAR_WIDTH / max(max(samples) for samples in seconds.values())
        for name, samples in seconds.items():
            y += _ROW_HEIGHT
            median = statistics.median(samples)
            low, middle, high = (
                _LABEL_WIDTH + scale * max(s, 0) for s in (min(samples), median, max(samples))
            )
            colour = "#1f77b4" if name.startswith("ckptd") else "#bbbbbb"
            parts += [
                text(_LABEL_WIDTH - 8, y + 4, name, "end"),
                line([(_LABEL_WIDTH, y), (middle, y)], colour, 14),
                line([(low, y), (high, y)], "black"),
                text(high + 6, y + 4, f"{median * 1e3:,.0f} ms", "start"),
            ]
    return picture(_LABEL_WIDTH + _BAR_WIDTH + _VALUE_WIDTH, y + _ROW_HEIGHT, parts)
