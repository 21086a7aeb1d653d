"""python -m tests.fuzz [TARGET...] [--seconds N]. It needs atheris."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

FINDINGS = Path("build/fuzz")


def fuzz(name, seconds, corpus):
    """libFuzzer ends the process when it is done, so each target has its own."""
    import atheris

    with atheris.instrument_imports(include=["fpm"]):
        from fpm.config.catalogue import ALL_DIRECTIVES
        from tests.fuzz.targets import TARGETS

    words = ALL_DIRECTIVES if name == "pool_files" else ["Content-Length: ", "chunked", "HTTP_"]
    (corpus / "words").write_text("".join(f'"{word}"\n' for word in words))
    (corpus / "inputs").mkdir()
    for number, seed in enumerate(TARGETS[name].seeds):
        (corpus / "inputs" / f"seed-{number}").write_bytes(seed)
    options = {
        "max_total_time": seconds,
        "max_len": 6000,
        "timeout": 10,
        "dict": corpus / "words",
        "artifact_prefix": FINDINGS / f"{name}-",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    flags = [f"-{key}={value}" for key, value in options.items()]
    atheris.Setup([name, *flags, str(corpus / "inputs")], TARGETS[name].check)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="default: all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--corpus", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.corpus:
        fuzz(*arguments.targets, arguments.seconds, arguments.corpus)

    from tests.fuzz.targets import TARGETS  # late, since atheris must see the first import

    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target {unknown.pop()!r}; choose from {', '.join(TARGETS)}")
    FINDINGS.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in arguments.targets or TARGETS:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="fpm-fuzz-") as corpus:
            options = ["--seconds", str(arguments.seconds), "--corpus", corpus]
            if subprocess.run([sys.executable, "-m", "tests.fuzz", name, *options]).returncode:
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}; the inputs are in {FINDINGS}")


main()
