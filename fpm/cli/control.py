"""The commands that inspect and steer a running master.

`fpm serve` loads this module too, so whatever would weigh on the master is imported on use.
"""

import json
from typing import TYPE_CHECKING

import click

from fpm.system.logfiles import printable

if TYPE_CHECKING:
    from fpm.cli.client import Client

pid_option = click.option(
    "--pid", type=click.IntRange(min=1), metavar="N", help="The master, if several are running."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _client(pid: int | None) -> "Client":
    from fpm.cli.client import Client

    return Client(pid)


@click.command()
@json_option
@pid_option
def status(as_json: bool, pid: int | None) -> None:
    """Show each pool and what its workers are doing."""
    document = _client(pid).get("/admin/status")
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        from fpm.cli.screen import print_status

        print_status(document)


@click.command()
@click.option(
    "-d",
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=1.0,
    metavar="SECONDS",
    help="Time between updates.  [default: 1]",
)
@click.option("-n", "--count", type=click.IntRange(min=1), metavar="N", help="End after N updates.")
@pid_option
def top(interval: float, count: int | None, pid: int | None) -> None:
    """Watch pools and workers live. Press q to leave."""
    from fpm.cli.screen import watch

    watch(_client(pid), interval, count)


@click.command()
@json_option
@pid_option
def stacks(as_json: bool, pid: int | None) -> None:
    """Show the request and Python stack of each busy worker."""
    document = _client(pid).get("/admin/stacks")
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        from fpm.cli.screen import print_stacks

        print_stacks(document)


@click.command()
@click.argument("pool", required=False)
@pid_option
def reload(pool: str | None, pid: int | None) -> None:
    """Load new code and settings, and wait for the outcome.

    Exits 1, with the traceback, if the old code stayed.
    """
    for line in _client(pid).reload(pool):
        click.echo(printable(line))
    click.echo("Reloaded.")


@click.command()
@click.argument("words", nargs=-1, metavar="[POOL] N")
@pid_option
def scale(words: tuple[str, ...], pid: int | None) -> None:
    """Resize a pool to N workers."""
    if len(words) not in (1, 2) or not words[-1].isdecimal() or int(words[-1]) < 1:
        raise click.UsageError("expected [POOL] N, where N is 1 or more workers")
    pool = words[0] if len(words) == 2 else None
    workers = int(words[-1])
    _client(pid).order("/admin/scale", pool=pool, workers=workers)
    click.echo(f"Scaling to {workers}.")


@click.command()
@click.argument("pool", required=False)
@click.option("--slot", type=click.IntRange(min=0), metavar="N", help="Only this slot's worker.")
@pid_option
def recycle(pool: str | None, slot: int | None, pid: int | None) -> None:
    """Replace workers, one by one, on the same code."""
    _client(pid).order("/admin/recycle", pool=pool, slot=slot)
    click.echo("Recycling.")


@click.command()
@pid_option
def stop(pid: int | None) -> None:
    """Stop gracefully, and wait until the master has exited."""
    _client(pid).stop()
    click.echo("Stopped.")


COMMANDS: list[click.Command] = [status, top, stacks, reload, scale, recycle, stop]
