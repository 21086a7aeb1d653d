"""The command line."""

import os
import resource
import signal
import sys
import time
from fnmatch import fnmatch
from types import FrameType

import click

from bench import report, results, runner
from bench.case import Case
from bench.cases import CASES
from bench.processes import LOAD_CORE, SERVER_CORE
from bench.servers import Setup, is_missing_mark


def choose_cases(patterns: tuple[str, ...]) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return case.name == pattern if case.only_when_named else fnmatch(case.name, pattern)

    for pattern in patterns:
        if not any(matches(case, pattern) for case in CASES):
            raise click.UsageError(f"No case matches {pattern!r}. See --list.")
    return [case for case in CASES if any(matches(case, p) for p in patterns or ("*",))]


def choose_setups(case: Case, patterns: list[str]) -> dict[str, Setup]:
    return {
        label: setup
        for label, setup in case.setups.items()
        if any(fnmatch(name, pattern) for name in (label, setup.server) for pattern in patterns)
    }


def interrupt(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # A second one would cut the clean-up short.
    raise KeyboardInterrupt


def prepare_process() -> None:
    """Children inherit all this. Servers are then moved to a core of their own."""
    if LOAD_CORE == SERVER_CORE:
        click.echo("Only one CPU: the load will compete with the servers.", err=True)
    os.sched_setaffinity(0, {LOAD_CORE})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, interrupt)


def measure(
    cases: list[Case], servers: list[str], rounds: int | None, seconds: float | None
) -> None:
    for pattern in servers:
        if not any(choose_setups(case, [pattern]) for case in CASES):
            raise click.UsageError(f"No case has the server {pattern!r}. See --list.")
    prepare_process()
    machine, versions = results.machine(), results.versions()
    failed = []
    for case in cases:
        setups = choose_setups(case, servers)
        for label in [label for label, setup in setups.items() if is_missing_mark(setup.server)]:
            click.echo(f"{case.name}: skipping {label}, which is not installed.")
            del setups[label]
        if not setups:
            continue
        began = time.monotonic()
        length = case.seconds and (seconds or case.seconds)
        result = results.Result(machine, versions, rounds or case.rounds, length)
        runner.run(case, setups, result)
        results.save(case, result)
        click.echo(
            f"{report.on_terminal(case, result)}\n\nTook {time.monotonic() - began:.0f} s.\n"
        )
        failed += [f"{case.name} ({label})" for label in result.failures]
    if failed:
        sys.exit(f"Failed to run: {', '.join(failed)}")


def describe(case: Case) -> str:
    lines = [case.about, f"servers: {', '.join(case.setups)}"]
    lines += (f"target: {target.what} {target.demand}" for target in case.targets)
    return "\n    ".join([case.name, *lines])


def publish() -> None:
    saved = [(case, result) for case in CASES if (result := results.load(case))]
    if not saved:
        raise click.ClickException("There are no results yet. Run `python -m bench` first.")
    click.echo(f"Wrote {len(saved)} of {len(CASES)} cases to {report.publish(saved)}")


@click.command()
@click.argument("cases", nargs=-1)
@click.option("--list", "only_list", is_flag=True, help="Show the cases and run nothing.")
@click.option("--servers", default="*", help="Names or globs, with commas between them.")
@click.option("--rounds", type=click.IntRange(1), help="In place of each case's own count.")
@click.option(
    "--seconds",
    type=click.FloatRange(0.1),
    help="The length of a round, in cases that have no timetable of their own.",
)
def main(
    cases: tuple[str, ...], only_list: bool, servers: str, rounds: int | None, seconds: float | None
) -> None:
    """Measure fpm beside its peers.

    CASES are names or globs. With none, every case runs but `soak`. A run replaces the saved
    results of its cases, and `python -m bench report` writes all saved results to
    docs/performance.md.
    """
    if cases == ("report",):
        publish()
    elif only_list:
        click.echo("\n".join(map(describe, choose_cases(cases) if cases else CASES)))
    else:
        measure(choose_cases(cases), servers.split(","), rounds, seconds)


if __name__ == "__main__":
    main()
