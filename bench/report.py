"""Renders results as Markdown."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from bench import chart
from bench.case import Case
from bench.results import Result, Verdict, judge

DOCS = Path(__file__).parent.parent / "docs"
BEGIN = "<!-- begin: written by `python -m bench report` -->"
END = "<!-- end: written by `python -m bench report` -->"
TARGET_COLUMNS = ["Measure", "Figure", "Target", "Outcome"]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"


def table(head: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    """Padded, so that it also reads well in a terminal."""
    lines = [head, *body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def verdict_cells(verdict: Verdict) -> list[str]:
    target, value, outcome = verdict
    return [target.what, number(value), target.demand, outcome.replace("missed", "**missed**")]


def figures(case: Case, result: Result) -> str:
    columns = list({column: None for row in result.rows.values() for column in row})
    body = [[label, *(number(row.get(c)) for c in columns)] for label, row in result.rows.items()]
    length = f" of {result.seconds:g} s" if result.seconds else ""
    rounds = f"Median of {result.rounds} rounds" if result.rounds > 1 else "One round"
    parts = [f"### {case.name}", f"{case.about} {rounds}{length}."]
    if body:
        parts.append(table(["Server", *columns], body))
    if result.failures:
        parts.append(f"Failed to run: {', '.join(result.failures)}.")
    return "\n\n".join(parts)


def on_terminal(case: Case, result: Result) -> str:
    parts = [figures(case, result)]
    verdicts = [judge(target, result) for target in case.targets]
    if measured := [verdict for verdict in verdicts if verdict.value is not None]:
        parts.append(table(TARGET_COLUMNS, map(verdict_cells, measured)))
    parts += (f"{label}: {why}" for label, why in result.failures.items())
    return "\n\n".join(parts)


def publish(results: Sequence[tuple[Case, Result]]) -> Path:
    """Rewrites the chart, and the part of the page between the markers."""
    verdicts = [(case, judge(t, result)) for case, result in results for t in case.targets]
    met = sum(verdict.outcome.startswith("met") for _, verdict in verdicts)
    parts = [
        "## Hardware and versions",
        *sorted({f"{result.machine}. {result.versions}." for _, result in results}),
        "## Targets",
        "![Peers' CPU per request divided by fpm's, for each case](performance.svg)",
        f"{met} of {len(verdicts)} targets are met.",
        table(["Case", *TARGET_COLUMNS], ([case.name, *verdict_cells(v)] for case, v in verdicts)),
        "## Figures",
        *(figures(case, result) for case, result in results),
    ]
    page = DOCS / "performance.md"
    before, _, rest = (page.read_text() if page.exists() else "# Performance\n\n").partition(BEGIN)
    after = rest.partition(END)[2] or "\n"
    page.write_text("\n\n".join([before + BEGIN, *parts, END + after]))
    (DOCS / "performance.svg").write_text(chart.draw(verdicts))
    return page
