"""The `fpm` command."""

import click

from fpm import __version__
from fpm.cli.control import COMMANDS
from fpm.cli.serve import check, serve
from fpm.cli.size import size


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "-v", "--version", prog_name="fpm")
def main() -> None:
    """A pre-fork WSGI and ASGI server in the style of PHP-FPM."""


for command in (serve, check, size, *COMMANDS):
    main.add_command(command)
