"""The grammar of pool files, and what a pool that comes from one is given."""

import glob
import os
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fpm.config.catalogue import ALL_DIRECTIVES, IGNORED, REFUSED
from fpm.config.errors import ConfigError
from fpm.config.load import Sources, dump, load_config
from fpm.config.settings import Config

CHECKOUT = Path(__file__).parents[2]
PHP_FPM = next(filter(shutil.which, glob.glob("/usr/sbin/php-fpm*")), None)
CLEAN = """\
[global]
log_level = warning
[www]
; a comment
listen = /run/$pool.sock
pm = dynamic
pm.max_children = 9
pm.min_spare_servers = 2
pm.max_spare_servers = 5
env[Name] = Value
"""
DYNAMIC = "[www]\npm = dynamic\npm.max_children = 5\n"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root changes user")
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def load(tmp_path):
    def load(text, **sources):
        (tmp_path / "fpm.conf").write_bytes(text if isinstance(text, bytes) else text.encode())
        defaults = {"config": "fpm.conf", "app": "site", "environ": {}, "cwd": str(tmp_path)}
        return load_config(Sources(**defaults | sources))

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" = ", "\t=\t").replace("\n", " \n\t"),
        CLEAN.replace(";", "#"),
        CLEAN.replace("\n", " # why\n"),
        CLEAN.replace("\n", ";why\n"),
        re.sub(r"(?m)^\[global|^[\w.]+|dynamic", lambda match: match[0].upper(), CLEAN),
        re.sub(r"= (.*)", r'= "\1"', CLEAN),
        CLEAN.replace("pm = ", "[WWW]\npm = "),
        CLEAN.removeprefix("[global]").rstrip(),
        CLEAN.replace("comment", "caf\xe9").encode("latin-1"),
    ],
)
def test_other_ways_of_saving_give_the_same_result(load, text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize(
    ("raw", "value"),
    [
        (r'"a\"b\\c\n\${N} ${N};x" ; comment', r'a"b\c\n${N} n;x'),
        ("'${N} $pool'", "${N} www"),
        ("$N", "n"),
        ('"$N" ; comment', "n"),
        ("'$N'", "$N"),
        ("$pool", "www"),
        ("${DOLLAR}", "$N"),
        ('"${N}"/x', "n/x"),
        ("${UNSET:-a b}", "a b"),
        ("${N:-other}", "n"),
        ("#fff", "#fff"),
        ("a#b #c", "a#b"),
        ("postgres://h/db?a=b&c=!", "postgres://h/db?a=b&c=!"),
        ('make("a;b") ; comment', 'make("a;b")'),
        ('%t "%m %r"', '%t "%m %r"'),
        ("false", "false"),
        ("", ""),
    ],
)
def test_values(load, raw, value):
    config = load(f"[www]\nenv[X] = {raw}", environ={"N": "n", "DOLLAR": "$N"})
    assert config.pools[0].env == {"X": value}


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")))
def test_any_text_can_be_quoted(load, value):
    quoted = re.sub(r'["\\$]', r"\\\g<0>", value)
    assert load(f'[www]\nenv[X] = "{quoted}"').pools[0].env["X"] == value.replace("$pool", "www")


@seeded
@given(
    st.lists(
        st.tuples(
            st.sampled_from([*ALL_DIRECTIVES, "[global]\npid", "env[A]", "listen[]"]),
            st.text("01.:/[]{}$\"'\\%;#(ms -\0é", max_size=6),
        ),
        max_size=2,
    )
)
def test_any_file_gives_sendable_settings_or_a_config_error(load, lines):
    try:
        config = load("[www]\n" + "".join(f"{key} = {text}\n" for key, text in lines))
    except ConfigError as error:
        assert re.search(r"fpm\.conf:\d+: ", str(error))
    else:
        assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config
        assert "[www]" in dump(config)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("[www]\n\npm.max_childern = 1", 3, "did you mean 'pm.max_children'"),
        ("[www]\nworkers = 1", 2, "did you mean 'pm.max_children'"),
        ("[www]\nbind = :80", 2, "did you mean 'listen'"),
        ("[www]\nzzz = 1", 2, "unknown directive 'zzz'$"),
        ("[www]\n\x1b[2J = 1", 2, r"'\\x1b\[2J' is not the name"),
        ("[www]\npid = /a", 2, r"belongs in \[global\]"),
        ("pm = static\n[www]", 1, "belongs in a pool"),
        ("[www]\nthreads 4", 2, "no '='"),
        ("[www", 1, "expected a section"),
        ("[]", 1, "name of a pool"),
        ('[www]\nping.response = "a\nb"', 2, "not closed"),
        ("[www]\nuser = ${USER", 2, r"expected \$\{NAME\}"),
        ("pid = /run/$pool", 1, "no meaning in"),
        ("[www]\nenv = a", 2, r"env\[NAME\]"),
        ("[www]\nthreads[] = 1", 2, "write 'threads = value'"),
        ("[www]\nthreads = many", 2, "threads: expected a whole number of 1 or more, not 'many'"),
        ("[www]\napparmor_hat = web", 2, "does not change hats"),
        ("[www]\nchdir = nowhere", 2, "is not a folder"),
        ("[www]\npython = .", 2, "no interpreter at .*bin/python"),
        ("[www]\nlisten =", 2, "needs an address"),
        ("[www]\npm = ondemand", 2, "needs pm.max_children"),
        (DYNAMIC, 2, "needs pm.min_spare_servers"),
        (DYNAMIC + "pm.min_spare_servers=1\npm.max_spare_servers=6", 5, "more than pm.max_chi"),
        (DYNAMIC + "pm = adaptive\npm.min_children = 6", 5, "more than pm.max_children"),
        ("[www]\nrequest_slowlog_timeout=9\nrequest_terminate_timeout=5", 2, "9 is more than"),
        ("[www]\npm.status_path = /s\nping.path = /s", 3, "same as"),
        ("[a]\nlisten = /s\n[b]\nlisten = unix:/s", 4, r"listen of \[a\]"),
        ("include = fpm.conf", 1, "include itself"),
        ("include = nowhere/*.conf", 1, "cannot read .*nowhere"),
        ("[www]".encode("utf-16"), 1, "not UTF-8"),
        (b"[www]\nenv[A] = caf\xe9", 2, "not UTF-8"),
    ],
)
def test_errors_name_file_line_and_cause(load, tmp_path, text, line, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        load(text)
    assert str(error.value).startswith(f"{tmp_path}/fpm.conf:{line}: ")


def test_missing_and_empty_sources(load, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ConfigError, match=r"cannot read .*gone: No such file"):
        load("", config="gone")
    with pytest.raises(ConfigError, match=r"no \*\.conf file"):
        load("", config="empty")
    with pytest.raises(ConfigError, match="no pool is defined"):
        load("[global]")


def test_folders_and_includes_are_read_in_order(load, tmp_path):
    folder = tmp_path / "pool[s]"
    folder.mkdir()
    (folder / "b.conf").write_text("[a]\nthreads = 3\n[b]\nlisten = /b\ninclude = $pool.inc")
    (folder / "a.conf").write_text("[a]\nthreads = 2\nlisten = /a")
    (folder / "b.inc").write_text("threads = 4")
    (folder / "a.conf.bak").write_text("nonsense")
    for config in (load("", config=str(folder)), load("include = pool*/*.conf")):
        assert [(pool.name, pool.threads) for pool in config.pools] == [("a", 3), ("b", 4)]


def test_the_last_line_replaces_a_list_and_brackets_add_to_it(load):
    (pool,) = load("[www]\nlisten = /a\nlisten = /b\nlisten[] = /c\nwarmup[] = /x?a,b").pools
    assert [listen.address.path for listen in pool.listen] == ["/b", "/c"]
    assert pool.warmup == ("/x?a,b",)


@pytest.mark.parametrize(
    ("lines", "notice"),
    [
        ("php_value[a] = 1\nphp_value[b] = E_ALL & ~1\nphp_flag[c] = on", "php_flag, php_value"),
        ("include = *.none", "no file matches"),
        ("env[A] = 1\nenv[A] = 2", "the first one counts"),
        ("env[A] = ${UNSET}", "'UNSET' is not set"),
        ("listen = 9000", "listen.allowed_clients"),
        ("pm.max_spare_servers = 3", "without 'pm = dynamic'"),
    ],
)
def test_notices(load, lines, notice):
    (only,) = load(f"[www]\n{lines}").notices
    assert notice in only


@pytest.mark.parametrize(
    ("lines", "protocol"),
    [
        ("", "http"),
        ("listen = /s", "auto"),
        ("listen = fd://3", "auto"),
        ("listen = 127.0.0.1:9000", "auto"),
        ("listen = [::1]:9000", "auto"),
        ("listen = localhost:9000", "auto"),
        ("listen = 9000", "http"),
        ("listen = 10.0.0.1:9000", "http"),
        ("listen = 9000\nlisten.allowed_clients = 10.0.0.2", "auto"),
        ("listen = 9000\nlisten.protocol = fastcgi", "fastcgi"),
        ("listen = uwsgi://9000\nlisten.protocol = http", "uwsgi"),
    ],
)
def test_fastcgi_is_offered_only_where_it_is_trusted(load, lines, protocol):
    assert load(f"[www]\n{lines}").pools[0].listen[0].protocol == protocol


def test_options_beat_files(load):
    overrides = (
        ("pm.max_children", "1", "--workers"),
        ("listen", "127.0.0.1:1", "--listen"),
        ("listen", "/b", "--listen"),
        ("env[Name]", "Other", "--env"),
    )
    (pool,) = load(CLEAN, overrides=overrides).pools
    assert (pool.pm, pool.pm_max_children, pool.env) == ("static", 1, {"Name": "Other"})
    assert list(map(str, pool.listen)) == ["http://127.0.0.1:1", "unix:/b"]


def test_defaults_in_a_pool_file(load):
    (pool,) = load(CLEAN).pools
    assert (pool.from_file, pool.decorate_workers_output, pool.timeout) == (True, True, 0)
    assert (pool.app, pool.pm_start_servers) == ("site", 3)
    assert pool.access_format == '%R - %u %t "%m %r" %s'


@pytest.mark.parametrize(
    ("lines", "cleared"),
    [
        ("", True),
        ("clear_env = no", False),
        ("app = own", False),
        ("app = own\nclear_env = yes", True),
        (f"app = own\nuser = {os.geteuid()}", False),
        pytest.param("app = own\nuser = nobody", True, marks=needs_root),
    ],
)
def test_who_inherits_the_environment(load, lines, cleared):
    assert load(f"[www]\n{lines}").pools[0].clear_env is cleared


@needs_root
def test_unknown_users_are_refused(load):
    with pytest.raises(ConfigError, match=r"fpm\.conf:2: user: .*no-such-user"):
        load("[www]\nuser = no-such-user")


def test_where_relative_paths_start(load, tmp_path):
    (tmp_path / "p/www/v1/venv/bin").mkdir(parents=True)
    (tmp_path / "p/www/v1/venv/bin/python").symlink_to("/bin/sh")
    (tmp_path / "p/www/current").symlink_to("v1")
    text = "pid = pid\n[www]\nslowlog = slow\npython = venv\npythonpath = a, /b\nchdir = current\n"
    config = load(text + "prefix = $pool", prefix="p", overrides=(("access.log", "log", "-o"),))
    (pool,) = config.pools
    assert config.settings.pid == f"{tmp_path}/p/pid"
    assert (pool.slowlog, pool.access_log) == (f"{tmp_path}/p/www/slow", f"{tmp_path}/log")
    assert pool.chdir == f"{tmp_path}/p/www/current"
    assert pool.python == f"{pool.chdir}/venv/bin/python"
    assert pool.pythonpath == (f"{pool.chdir}/a", "/b")


def test_chdir_and_python_are_inside_chroot(load, tmp_path):
    (tmp_path / "jail/site").mkdir(parents=True)
    (tmp_path / "jail/site/python").touch()
    assert load("[www]\nchroot = jail\npython = /site/python").pools[0].chdir == "/"
    [pool] = load("[www]\nchroot = jail\nchdir = /site\npython = python").pools
    assert (pool.chdir, pool.python) == ("/site", "/site/python")


def test_dump_gives_origins_and_hides_the_token(load, tmp_path):
    text = dump(load("admin.token = s3cret\n" + CLEAN, overrides=(("timeout", "90", "-o"),)))
    lines = {" ".join(line.split()) for line in text.splitlines()}
    assert f"pm.max_children = 9 ; {tmp_path}/fpm.conf:8" in lines
    assert {"timeout = 90s ; -o", "request.max_head = 64K ; default", "app = site ; APP"} <= lines
    assert "s3cret" not in text


def test_the_example_pool_loads_with_no_notice():
    config = load_config(Sources(config="conf.d", environ={}, cwd=str(CHECKOUT)))
    assert (config.pools[0].app, config.notices) == ("examples.hello:application", ())


@pytest.mark.skipif(not PHP_FPM, reason="php-fpm is not installed")
def test_debians_files_load_unedited(load):
    (path, *_) = glob.glob("/etc/php/*/fpm/php-fpm.conf")
    (pool,) = load("", config=path).pools
    assert (pool.user, pool.pm, pool.listen[0].protocol) == ("www-data", "dynamic", "auto")


@pytest.mark.skipif(not PHP_FPM, reason="php-fpm is not installed")
def test_php_fpm_reads_the_same_values_and_has_no_directive_that_fpm_lacks(load, tmp_path):
    (tmp_path / "more.inc").write_text("pm.max_requests = 7\n")
    text = (
        f'error_log = {tmp_path}/log\n[${{N}}]\nuser = nobody\nlisten = /tmp/"$pool".sock\n'
        "PM = dynamic\npm.max_children = 9\npm.min_spare_servers = 2\npm.max_spare_servers = 5\n"
        f"include = {tmp_path}/*.inc\nping.path = /ping\nping.response = 'a ${{N}} $pool' ; c\n"
        'env[A] = "a\\"b\\\\c\\n${N};x"\n'
    )
    (pool,) = load(text, environ={"N": "shop"}).pools
    command = [PHP_FPM, "-n", "-tt", "-y", tmp_path / "fpm.conf"]
    output = subprocess.run(command, env={"N": "shop"}, capture_output=True, text=True, check=True)
    theirs = dict(re.findall(r"NOTICE: \t(\S+) = (.*)", output.stderr))

    assert theirs.pop("env[A]") == pool.env["A"]
    assert theirs["listen"] == pool.listen[0].address.path
    for name in ("pm", "pm.start_servers", "pm.max_requests", "pm.max_spawn_rate", "ping.response"):
        assert theirs[name] == str(getattr(pool, ALL_DIRECTIVES[name].attribute))
    assert set(theirs) - set(ALL_DIRECTIVES) <= {*IGNORED, *REFUSED}
