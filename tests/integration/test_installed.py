"""fpm as its users get it: installed in a virtualenv of its own, away from this checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.harness.nginx import readme_site
from tests.harness.server import ROOT
from tests.harness.traffic import Traffic


def run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.DEVNULL)


def copy_of_the_source(folder):
    """A build writes into its source folder, so it gets one of its own."""
    source = folder / "source"
    shutil.copytree(ROOT / "fpm", source / "fpm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", *author, "-c", "commit.gpgsign=false", "commit", "-m", "All of it", cwd=source)
    return f"git+file://{source}"


@pytest.mark.parametrize(("package", "gateway"), [(wheel, "wsgi"), (git_url, "asgi")])
def test_an_installed_fpm_serves_and_recycles_behind_nginx(serve, nginx, folder, package, gateway):
    home = folder / "venv"
    venv.create(home, symlinks=True)
    # This lends it pip and the dependencies. Their own .pth files, such as the one for this
    # checkout, are not read.
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    source = copy_of_the_source(folder)
    install = (home / "bin/python", "-I", "-m", "pip", "install", "--ignore-installed")
    run(*install, *offline, "--no-compile", package(source))
    shutil.rmtree(source)
    app = (ROOT / "tests/apps/puppet.py").read_text()
    where = "import fpm; Path('where').write_text(fpm.__file__)"
    (folder / "app.py").write_text(f"{app}\napplication = {gateway}\n{where}\n")

    server = serve(
        *("app:application", "--workers", 2, "--max-requests", 10),
        command=[home / "bin/fpm"],
        listen="unix",
        environ={"PYTHONPATH": ""},
    )
    front = nginx(server.address, site=readme_site(server.address.removeprefix("unix:")))
    with Traffic(front.address, connections=2, rate=200) as traffic:
        server.wait_for_events("drain", 3)
        traffic.wait_for_more(20)

    traffic.assert_each_ran_once(folder)
    assert len({response.header("x-pid") for response in traffic.answered.values()}) > 2
    assert (folder / "where").read_text() == str(packages / "fpm/__init__.py")
