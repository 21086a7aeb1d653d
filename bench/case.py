"""What a case is: some setups, a way to measure each, and the targets for the figures."""

import operator
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace

from bench.servers import Setup
from bench.site import Site, serve

Figures = dict[str, float]
"""By column heading."""
Rows = Mapping[str, Figures]
"""By the label of the setup."""
Rounds = Generator[Figures, None, None]
Trial = Callable[[Setup, float], Rounds]
"""Measures a round of so many seconds each time it is advanced."""

CPU = "CPU µs/request"
RATE = "requests/s"
P99 = "p99 ms"
SLOWEST = "slowest ms"
ERRORS = "errors"
LOST = "lost"
TWICE = "run twice"
MISCOUNTED = "miscounted"
FAULTS = (ERRORS, LOST, TWICE, MISCOUNTED)
"""Summed over the rounds, where a median would hide them."""

RELATIONS = {"<": operator.lt, "≤": operator.le, "≥": operator.ge, ">": operator.gt}


@dataclass(frozen=True)
class Target:
    what: str
    value: Callable[[Rows], float]
    """Raises KeyError if a row that it needs is missing."""
    relation: str
    bound: float
    aim: float | None = None
    rivals: tuple[str, ...] = ()
    """Set where the value is the ratio of their CPU per request to fpm's."""

    def holds(self, value: float) -> bool:
        return bool(RELATIONS[self.relation](value, self.bound))

    @property
    def demand(self) -> str:
        return f"{self.relation} {self.bound:g}" + (f" (aim {self.aim:g})" if self.aim else "")


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    setups: Mapping[str, Setup]
    trial: Trial
    targets: Sequence[Target] = ()
    rounds: int = 1
    seconds: float = 0
    """Zero where the case has a timetable of its own."""
    only_when_named: bool = False


def limit(column: str, relation: str, bound: float, row: str = "fpm") -> Target:
    return Target(f"{row}: {column}", lambda rows: rows[row][column], relation, bound)


def faultless(*labels: str) -> Target:
    def faults(rows: Rows) -> float:
        return sum(rows[label].get(column, 0) for label in labels for column in FAULTS)

    return Target("fpm: failed requests", faults, "≤", 0)


def quotient(column: str, row: str, other: str, relation: str, bound: float) -> Target:
    def value(rows: Rows) -> float:
        return rows[row][column] / rows[other][column]

    return Target(f"{column}: {row} ÷ {other}", value, relation, bound)


def best_of(rivals: Sequence[str]) -> str:
    """gunicorn's kinds of worker count as one server."""
    names = sorted({rival.split("-")[0] for rival in rivals})
    return rivals[0] if len(rivals) == 1 else f"best of {', '.join(names)}"


def cheaper(rivals: Sequence[str], must: float, aim: float | None = None) -> Target:
    """The best rival's CPU per request divided by fpm's."""

    def ratio(rows: Rows) -> float:
        costs = [rows[rival][CPU] for rival in rivals if rival in rows]
        if not costs:
            raise KeyError(rivals)
        return min(costs) / rows["fpm"][CPU]

    return Target(f"CPU: {best_of(rivals)} ÷ fpm", ratio, "≥", must, aim, tuple(rivals))


def afresh(measure: Callable[[Site, float], Figures]) -> Trial:
    """Makes a trial that starts a new server for each round."""

    def trial(setup: Setup, seconds: float) -> Rounds:
        while True:
            with serve(setup) as site:
                figures = measure(site, seconds)
            yield figures

    return trial


def beside(setup: Setup, *peers: str) -> dict[str, Setup]:
    return {server: replace(setup, server=server) for server in ("fpm", *peers)}


def preloaded_gunicorn(setup: Setup) -> dict[str, Setup]:
    return {"gunicorn-preload": replace(setup, server="gunicorn", flags=("--preload",))}
