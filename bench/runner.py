"""Runs a case: its setups take turns, round after round."""

import statistics
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, closing

from bench.case import FAULTS, Case, Figures
from bench.results import Result
from bench.servers import Setup


def summarise(samples: list[Figures]) -> Figures:
    def column(name: str) -> float:
        values = [sample[name] for sample in samples if name in sample]
        return sum(values) if name in FAULTS else statistics.median(values)

    return {name: column(name) for sample in samples for name in sample}


def run(case: Case, setups: Mapping[str, Setup], result: Result) -> None:
    """Fills in the result. A setup that fails drops out, and the rest go on."""
    with ExitStack() as stack:
        trials = {
            label: stack.enter_context(closing(case.trial(setup, result.seconds)))
            for label, setup in setups.items()
        }
        result.samples = {label: [] for label in trials}
        for number in range(result.rounds):
            # The order flips, so that a drift in the machine's speed favours no one.
            for label in reversed(trials) if number % 2 else trials:
                if label in result.failures:
                    continue
                try:
                    result.samples[label].append(next(trials[label]))
                except Exception as error:
                    result.failures[label] = "".join(traceback.format_exception_only(error))
    result.rows = {
        label: summarise(samples)
        for label, samples in result.samples.items()
        if label not in result.failures
    }
