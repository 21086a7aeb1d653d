"""Settings that come from the command line and the environment."""

import click
import pytest

from fpm.cli.options import settings_options
from fpm.config.errors import ConfigError
from fpm.config.load import load_config


@click.command()
@settings_options
def command(sources):
    return sources


def sources_of(line):
    return command.main(line.split(), standalone_mode=False)


def pool_of(line):
    (pool,) = load_config(sources_of(line)).pools
    return pool


@pytest.fixture(autouse=True)
def plain_surroundings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("PORT", "WEB_CONCURRENCY", "SCRIPT_NAME", "FORWARDED_ALLOW_IPS"):
        monkeypatch.delenv(name, raising=False)


def test_the_default_pool(tmp_path):
    pool = pool_of("site:app")
    assert (pool.name, pool.app, pool.chdir) == ("www", "site:app", str(tmp_path))
    assert (pool.pm, pool.pm_max_children, pool.timeout) == ("static", 0, 60)
    assert not (pool.from_file or pool.clear_env or pool.decorate_workers_output)
    assert pool.access_format == "combined"


def test_each_option_sets_its_directive(tmp_path):
    line = "site -w 3 --threads 4 --max-requests 5 --timeout 2m --access-log - -e A=b=c --chdir /"
    config = load_config(sources_of(line + " -g pid -o log_level=info -o warmup[]=/a -o warmup=/b"))
    (pool,) = config.pools
    assert (pool.pm_max_children, pool.threads, pool.pm_max_requests) == (3, 4, 5)
    assert (pool.timeout, pool.access_log, pool.chdir) == (120, "/dev/stdout", "/")
    assert (pool.env, pool.warmup) == ({"A": "b=c"}, ("/a", "/b"))
    assert (config.settings.pid, config.settings.log_level) == (f"{tmp_path}/pid", "info")


def test_a_named_process_manager_beats_the_one_that_workers_implies():
    assert pool_of("site -o pm=ondemand -w 3").pm == "ondemand"


@pytest.mark.parametrize(
    ("options", "port", "listeners"),
    [
        ("", "", ["http://127.0.0.1:8000"]),
        ("", "5000", ["http://*:5000"]),
        ("--port 81", "5000", ["http://127.0.0.1:81"]),
        ("--host ::1", "", ["http://[::1]:8000"]),
        ("--host 0.0.0.0", "5000", ["http://0.0.0.0:5000"]),
        ("-b /a --bind fastcgi://:9", "bad", ["unix:/a", "fastcgi://*:9"]),
        ("-b :0 --listen :0 -o listen.allowed_clients=::1", "", ["http://*:0", "http://*:0"]),
    ],
)
def test_listeners(monkeypatch, options, port, listeners):
    monkeypatch.setenv("PORT", port)
    assert list(map(str, pool_of(f"site {options}").listen)) == listeners


def test_gunicorns_variables_supply_defaults(monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "6")
    monkeypatch.setenv("SCRIPT_NAME", "/shop/")
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", "*")
    pool = pool_of("site")
    assert (pool.pm_max_children, pool.root_path) == (6, "/shop")
    assert (pool.trusted_scheme_proxies, pool.trusted_proxies) == (("unix", "*"), ())
    assert pool_of("site -w 2").pm_max_children == 2

    monkeypatch.setenv("WEB_CONCURRENCY", "many")
    with pytest.raises(ConfigError, match=r"^\$WEB_CONCURRENCY: "):
        pool_of("site")


def test_gunicorns_file_gets_a_notice(tmp_path):
    (tmp_path / "gunicorn.conf.py").touch()
    (notice,) = load_config(sources_of("site")).notices
    assert "gunicorn.conf.py is not read" in notice


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "pool www has no application"),
        ("a:b:c", "^APP: expected module:name"),
        ("site -w 0", "^--workers: .*1 or more, not '0'"),
        ("site --port http", "^--port: "),
        ("site -o threads", "^-o: expected KEY=VALUE, not 'threads'"),
        ("site -e DEBUG", "^--env: expected KEY=VALUE"),
        ("site -o treads=2", "^-o: unknown directive 'treads'; did you mean 'threads'"),
        ("site -e A=\udce9", "not UTF-8"),
        ("site -p nowhere", "^--prefix: "),
        ("site -b :81 -o admin.listen=81", "admin.listen"),
        ("site -o admin.token=s3cr\xe9t", "ASCII with no spaces$"),
    ],
)
def test_bad_values_are_config_errors(line, message):
    sources = sources_of(line)
    with pytest.raises(ConfigError, match=message):
        load_config(sources)


def test_a_start_inside_a_link_follows_the_link_at_reload(monkeypatch, tmp_path):
    current = tmp_path / "current"
    for release in ("v1", "v2"):
        (tmp_path / release).mkdir()
    current.symlink_to("v1")
    monkeypatch.chdir(current)
    monkeypatch.setenv("PWD", str(current))
    sources = sources_of("site")

    current.unlink()
    current.symlink_to("v2")
    assert load_config(sources).pools[0].chdir == str(current)
    assert pool_of("site").chdir == str(tmp_path / "v1"), "a stale $PWD must not count"
