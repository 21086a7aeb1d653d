"""A chart of the ratios in CPU per request."""

import math
from collections.abc import Iterable
from html import escape

from bench.case import Case, best_of
from bench.results import Verdict

WIDTH, ROW, TOP = 820, 15, 58
LABELS_END, LEVEL, DOUBLING = 380, 550, 58
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16)
WIN, LOSS, INK, GRID = "#2a7ab0", "#d9722b", "#222", "#ddd"


def position(ratio: float) -> float:
    return round(LEVEL + DOUBLING * math.log2(min(max(ratio, TICKS[0]), TICKS[-1])), 1)


def text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{INK}">{escape(words)}</text>'


def line(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<path d="M{x} {top}V{bottom}" stroke="{colour}"/>'


def bar(y: int, label: str, ratio: float, must: float) -> list[str]:
    left, right = sorted((LEVEL, position(ratio)))
    return [
        text(LABELS_END, y + 10, label, "end"),
        f'<rect x="{left}" y="{y + 1}" width="{right - left:.1f}" height="{ROW - 4}" '
        f'fill="{WIN if ratio >= 1 else LOSS}"/>',
        line(position(must), y, y + ROW - 2, INK),
        text(LABELS_END + 40, y + 10, f"{ratio:.2f}", "end"),
    ]


def draw(verdicts: Iterable[tuple[Case, Verdict]]) -> str:
    bars = [
        (f"{case.name}: {best_of(target.rivals)}", value, target.bound)
        for case, (target, value, _) in verdicts
        if target.rivals and value is not None
    ]
    height = TOP + ROW * len(bars) + 8
    shapes = [
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(WIDTH / 2, 16, "The peer's CPU per request divided by fpm's (log scale)", "middle"),
        text(WIDTH / 2, 31, "Above 1, fpm is cheaper. The black mark is the target.", "middle"),
    ]
    for tick in TICKS:
        x = position(tick)
        shapes += [line(x, TOP - 3, height - 6, GRID), text(x, TOP - 7, f"{tick:g}", "middle")]
    for index, (label, ratio, must) in enumerate(bars):
        shapes += bar(TOP + ROW * index, label, ratio, must)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="11">\n' + "\n".join(shapes) + "\n</svg>\n"
    )
