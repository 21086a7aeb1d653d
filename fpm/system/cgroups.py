"""Finding and reading the control groups of this process, in version 1 or 2."""

import re
from pathlib import Path, PurePosixPath


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="surrogateescape").splitlines()
    except OSError:  # which files exist depends on the version and on the enabled controllers
        return []


def read_numbers(file: Path) -> list[int]:
    """The numbers of a one-line file; none if it is missing or says "max" or -1 for no limit."""
    words = " ".join(_lines(file)).split()
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def read_table(file: Path) -> dict[str, list[int]]:
    """The numbers after the name on each line, as in memory.stat, /proc/meminfo or /proc/stat."""
    rows = filter(None, map(str.split, _lines(file)))
    return {
        name.rstrip(":"): [int(word) for word in words if word.isdecimal()] for name, *words in rows
    }


def folders(controller: str, root: Path) -> list[Path]:
    """This process's group under a controller, then each ancestor that can be seen."""
    groups = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # Version 2 has the line with no names, and every controller that version 1 has not taken.
    version_1 = controller in groups
    group = groups.get(controller if version_1 else "")
    if group is None:
        return []
    visible: list[Path] = []
    for line in _lines(root / "proc/self/mountinfo"):
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if (kind == "cgroup" and controller in options) if version_1 else kind == "cgroup2":
            top, mount = _unescape(fields[3]), root / _unescape(fields[4]).lstrip("/")
            # A container is often shown only its own part of the tree.
            below = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            visible = max(visible, [mount / each for each in (below, *below.parents)], key=len)
    return visible


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
