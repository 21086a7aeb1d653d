"""A program that watches folders. It prints an empty line, then a path for each change."""

import contextlib
import os
import sys
from importlib.util import cache_from_source

import watchfiles

from fpm.system.processes import die_with_parent


def main(folders: list[str]) -> None:
    die_with_parent(True)
    batches = watchfiles.watch(
        *folders,
        watch_filter=watchfiles.PythonFilter(extra_extensions=(".conf", ".env")),
        rust_timeout=200,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    for number, batch in enumerate(batches):
        paths = [path for _, path in batch]
        for path in paths:
            # Bytecode passes for current if a second save, of the same size, came within a second.
            with contextlib.suppress(OSError):
                os.unlink(cache_from_source(path))
        if not number:
            os.write(1, b"\n")
        if paths:
            os.write(1, os.fsencode(min(paths)) + b"\n")


if __name__ == "__main__":
    main(sys.argv[1:])
