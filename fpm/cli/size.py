"""`fpm size`. What does the measuring is imported on use, so other commands start fast."""

import re

import click

from fpm.cli.options import settings_options
from fpm.cli.serve import allow_root_option, reporting_bad_settings, require_app
from fpm.config.load import Sources
from fpm.config.settings import Config, PoolSettings


def _check_urls(_: click.Context, __: click.Parameter, urls: tuple[str, ...]) -> tuple[str, ...]:
    for url in urls:
        if not re.match(r"/|https?://[^/]", url):
            raise click.BadParameter(f"expected a path such as /search?q=a, or a full URL: {url!r}")
    return urls


@click.command()
@click.option(
    "--url",
    "urls",
    metavar="PATH",
    multiple=True,
    callback=_check_urls,
    help="A typical request, to be sent many times as a GET. A full URL also sets its Host and "
    "scheme. Repeat it for a mix.",
)
@click.option(
    "--db-max-connections",
    type=click.IntRange(min=1),
    metavar="N",
    help="The database's limit on connections.",
)
@click.option(
    "--hosts",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Machines like this one that share the database.  [default: 1]",
)
@click.option("--pool", "name", metavar="NAME", help="The pool, if --config has several.")
@settings_options
@allow_root_option
def size(
    sources: Sources,
    urls: tuple[str, ...],
    db_max_connections: int | None,
    hosts: int,
    name: str | None,
    allow_root: bool,
) -> None:
    """Measure a worker of APP, and recommend pool and database-connection sizes.

    It starts one worker on a private socket, and prints a section for a pool file. It exits 1 if
    the app or a URL fails, or if no size fits.
    """
    import asyncio

    from fpm.cli.client import CommandError
    from fpm.master.invocation import Invocation
    from fpm.master.logs.error_log import close_error_log
    from fpm.master.measuring import MeasuringError, measure
    from fpm.policy.sizing import Machine, recommend, render_advice
    from fpm.system import resources

    require_app(sources)
    machine = Machine(resources.cpu_count(), resources.available_memory())
    with reporting_bad_settings():
        invocation = Invocation(sources, allow_root)
        settings = _choose_pool(invocation.load(), name)
        try:
            measurement = asyncio.run(measure(invocation, settings, urls))
        except MeasuringError as error:
            raise CommandError(str(error)) from None
        except asyncio.CancelledError:
            raise click.Abort from None
        finally:
            close_error_log()
    advice = recommend(measurement, machine, settings.threads, db_max_connections, hosts)
    click.echo(render_advice(advice, settings.name), nl=False)
    if not advice.fits:
        raise CommandError("no size fits; the section's comments say why")


def _choose_pool(config: Config, name: str | None) -> PoolSettings:
    chosen = [pool for pool in config.pools if name in (None, pool.name)]
    if len(chosen) != 1:
        names = ", ".join(pool.name for pool in config.pools)
        raise click.UsageError(f"choose a pool with --pool: {names}")
    return chosen[0]
