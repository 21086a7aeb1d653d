"""The figures of each case, kept as one JSON file each."""

import json
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from bench import nginx
from bench.case import Case, Figures, Target
from bench.servers import MARKS, php_fpm_program

FOLDER = Path(__file__).parent / "results"
PACKAGES = ("fpm-server", "gunicorn", "uvicorn", "granian", "uWSGI", *MARKS)
FRAMEWORKS = ("Django", "Flask", "fastapi")


@dataclass
class Result:
    machine: str
    versions: str
    rounds: int
    seconds: float
    rows: dict[str, Figures] = field(default_factory=dict)
    samples: dict[str, list[Figures]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


class Verdict(NamedTuple):
    target: Target
    value: float | None
    outcome: str


def judge(target: Target, result: Result) -> Verdict:
    try:
        value = target.value(result.rows)
    except KeyError:
        return Verdict(target, None, "not measured")
    if not target.holds(value):
        return Verdict(target, value, "missed")
    if absent := [rival for rival in target.rivals if rival not in result.rows]:
        return Verdict(target, value, f"open: no figure for {', '.join(absent)}")
    return Verdict(target, value, "met, aim too" if target.aim and value >= target.aim else "met")


def save(case: Case, result: Result) -> None:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{case.name}.json").write_text(json.dumps(asdict(result), indent=1))


def load(case: Case) -> Result | None:
    path = FOLDER / f"{case.name}.json"
    return Result(**json.loads(path.read_text())) if path.exists() else None


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {psutil.cpu_count()} CPUs, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release().split('-')[0]}"
    )


def versions() -> str:
    found = {"Python": platform.python_version()}
    for package in (*PACKAGES, *FRAMEWORKS):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    for name, program in {
        "php-fpm": php_fpm_program(),
        "nginx": nginx.PROGRAM,
        "wrk": "wrk",
    }.items():
        with suppress(FileNotFoundError):
            done = subprocess.run([program or name, "-v"], capture_output=True, text=True)
            found[name] = re.findall(r"\d+\.\d+\.\d+", done.stdout + done.stderr)[0]
    return ", ".join(f"{name} {version}" for name, version in found.items())
