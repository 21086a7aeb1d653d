import os

import pytest

from fpm.system.guarded_open import guarded_open

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
STRANGER = 54321


def append(path, data=b"x"):
    descriptor = guarded_open(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.write(descriptor, data)
    os.close(descriptor)


def link(path, target, owner):
    path.symlink_to(target)
    os.lchown(path, owner, -1)
    return path


@pytest.fixture
def site(tmp_path):
    for name, owner in (("site", STRANGER), ("site/release", STRANGER), ("etc", 0)):
        (tmp_path / name).mkdir()
        os.chown(tmp_path / name, owner, -1)
    return tmp_path / "site"


def test_a_users_link_may_lead_into_their_own_folder(site):
    append(link(site / "current", "release", STRANGER) / "log")
    append(link(site / "log", site / "current/log", STRANGER))
    assert (site / "release/log").read_text() == "xx"


@pytest.mark.parametrize(
    ("target", "rest"), [("../etc/log", ""), ("../etc", "log"), ("/proc/self/fd/1", "")]
)
def test_a_users_link_may_lead_nowhere_else(site, target, rest):
    with pytest.raises(PermissionError, match="a link of another user"):
        append(link(site / "link", target, STRANGER) / rest)
    assert not os.listdir(site.parent / "etc")


def test_roots_link_may_lead_to_a_pipe(site):
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as pipe, open(writer, "wb"):
        append(link(site / "log", f"/dev/fd/{writer}", 0))
        assert pipe.read(1) == b"x"


def test_a_loop_of_links_is_an_error(site):
    with pytest.raises(OSError, match="Too many levels"):
        append(link(site / "log", "log", 0))
