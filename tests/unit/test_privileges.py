import os
import pwd
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest

from fpm.system import acl
from fpm.system.denial import explain_denial
from fpm.system.privileges import Confinement, Identity, PrivilegeError, find_identity

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user or root")
STRANGER = Identity(54321, 54322, (54322, 54323), "54321", "")


@pytest.fixture
def public():
    """A folder that other users can reach, which tmp_path is not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def shell(confinement, script):
    with confinement.preexec() as enter:
        command = ["/bin/sh", "-c", script]
        return subprocess.check_output(command, preexec_fn=enter, cwd="/", text=True).splitlines()


def test_names_and_numbers_give_the_same_identity():
    nobody = pwd.getpwnam("nobody")
    identity = find_identity("nobody", "")
    assert identity == find_identity(str(nobody.pw_uid), str(nobody.pw_gid))
    assert (identity.name, identity.home) == ("nobody", nobody.pw_dir)


def test_the_current_user_needs_no_passwd_entry(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    identity = find_identity("", "")
    assert (identity.name, identity.home, identity.gid) == ("54321", "", os.getegid())
    assert identity == find_identity("54321", "")


@pytest.mark.parametrize(
    ("user", "group", "cause"),
    [
        ("no-such-user", "", "no user 'no-such-user'"),
        ("", "no-such-group", "no group 'no-such-group'"),
        ("54329", "", "group must be named"),
        ("4294967295", "0", "no user"),
        ("-1", "0", "no user"),
    ],
)
def test_unknown_names_are_explained(user, group, cause):
    with pytest.raises(PrivilegeError, match=cause):
        find_identity(user, group)


def test_limits_apply_without_a_change_of_user():
    confinement = Confinement(find_identity("", ""), priority=19, rlimit_files=99, rlimit_core=0)
    assert shell(confinement, "ulimit -n; ulimit -Hc; nice") == ["99", "0", "19"]


def test_unlimited_files_means_as_many_as_are_allowed():
    [limit] = shell(Confinement(find_identity("", ""), rlimit_files=-1), "ulimit -n")
    assert int(limit) >= resource.getrlimit(resource.RLIMIT_NOFILE)[1]


@needs_root
def test_user_and_all_groups_are_dropped():
    lines = shell(Confinement(STRANGER), "id -ru; id -u; id -g; id -G")
    assert lines == ["54321", "54321", "54322", "54322 54323"]


@needs_root
def test_chroot_leaves_no_working_folder_outside(public):
    (public / "inside").touch()

    def look_around():
        Confinement(STRANGER, chroot=str(public)).enter()
        os._exit(42 if os.listdir(".") == os.listdir("/") == ["inside"] else 1)

    assert subprocess.call(["true"], preexec_fn=look_around) == 42


def test_a_failure_in_the_child_is_raised_in_the_parent(tmp_path):
    confinement = Confinement(find_identity("", ""), chroot=str(tmp_path / "missing"))
    with pytest.raises(PrivilegeError, match=r"cannot chroot to .*missing: No such file"):
        shell(confinement, "true")


def test_denial_names_the_folder_behind_a_symlink(public):
    (public / "home").mkdir(0o700)
    (public / "home/python").touch(0o755)
    (public / "venv").mkdir()
    (public / "venv").chmod(0o755)
    for name, target in [("relative", "../home/python"), ("absolute", public / "home/python")]:
        (public / "venv" / name).symlink_to(target)
        denial = explain_denial(str(public / "venv" / name), STRANGER)
        assert denial.startswith(f"user 54321 may not enter {public}/home (owner ")
        assert denial.endswith("mode 0700)")


@pytest.mark.parametrize(("mode", "verb"), [(0o640, "read"), (0o744, "run"), (0o644, None)])
def test_denial_of_a_file(public, mode, verb):
    file = public / "file"
    file.touch()
    file.chmod(mode)
    denial = explain_denial(str(file), STRANGER)
    assert f"may not {verb} {file}" in denial if verb else denial is None


def test_an_acl_lifts_a_denial(public):
    (public / "app.py").touch()
    acl.set_permissions(str(public / "app.py"), 0o600, [], [54323])
    assert explain_denial(str(public / "app.py"), STRANGER) is None


def test_missing_files_and_link_loops_are_not_denials(public):
    (public / "loop").symlink_to("loop")
    for name in ("missing/app.py", "loop"):
        assert explain_denial(str(public / name), STRANGER) is None
