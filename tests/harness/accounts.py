"""An installation of fpm that other users can run, wherever the checkout and its Python are."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.harness.server import ROOT

_PYTHON = "python{}.{}".format(*sys.version_info)
_SYSTEM_PYTHON = Path("/usr/bin", _PYTHON)
_PACKAGES = (
    *("click", "h11", "httptools", "msgspec", "psutil", "setproctitle", "uvloop", "websockets"),
    *("asgiref", "django", "sqlparse"),
)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def needs(*programs):
    missing = [name for name in programs if not find_program(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def find_program(name):
    return shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")


def unshare(*options):
    """The start of a command that runs in namespaces of its own."""
    command = ("unshare", *options)
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs a root that may make namespaces")
    return command


def as_user(user, group):
    return ("setpriv", "--reuid", user, "--regid", group, "--clear-groups")


def public_folder():
    folder = tempfile.TemporaryDirectory(prefix="fpm-")
    os.chmod(folder.name, 0o755)
    return folder


class Installation:
    def __init__(self, folder):
        if not _SYSTEM_PYTHON.exists():
            pytest.skip(f"needs {_SYSTEM_PYTHON}")
        self.packages = folder / "packages"
        sources = [Path(importlib.util.find_spec(name).origin).parent for name in _PACKAGES]
        unused = shutil.ignore_patterns("LC_MESSAGES", "contrib", "*.c")
        for source in (ROOT / "fpm", *sources):
            shutil.copytree(source, self.packages / source.name, ignore=unused)
        self.python = self.virtualenv(folder / "venv") / "bin/python"
        # Its users may not write here, and would each compile fpm again.
        compile_all = [self.python, "-m", "compileall", "-q", self.packages / "fpm"]
        subprocess.run(compile_all, check=True)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        self.command = ("env", "-u", "PYTHONPATH", self.python, "-m", "fpm")

    def virtualenv(self, path, **modules):
        """One that has fpm, and the modules whose source is given."""
        site_packages = path / "lib" / _PYTHON / "site-packages"
        site_packages.mkdir(parents=True)
        (site_packages / "shared.pth").write_text(f"{self.packages}\n")
        for name, source in modules.items():
            (site_packages / f"{name}.py").write_text(source)
        (path / "pyvenv.cfg").write_text(f"home = {_SYSTEM_PYTHON.parent}\n")
        (path / "bin").mkdir()
        (path / "bin/python").symlink_to(_SYSTEM_PYTHON)
        return path


@pytest.fixture(scope="module")
def installation():
    with public_folder() as folder:
        yield Installation(Path(folder))
