"""The status and ping pages of a running pool, beside those of the real php-fpm."""

import html
import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.harness import accounts
from tests.harness.clients import connect
from tests.harness.server import Server
from tests.harness.waiting import PATIENCE, wait_until

PHP_FPM = max(Path("/usr/sbin").glob("php-fpm*"), default=None)
POOL = """
[global]
error_log = /proc/self/fd/2
[www]
listen = {folder}/{name}.sock
pm = static
pm.max_children = 2
pm.status_path = /status
pm.status_listen = {folder}/{name}-status.sock
ping.path = /ping
"""


@pytest.fixture(scope="module")
def server():
    with accounts.public_folder() as name:
        folder = Path(name)
        (folder / "fpm.conf").write_text(POOL.format(folder=folder, name="fpm"))
        server = Server(
            folder,
            *("tests.apps.puppet:wsgi", "-R", "-y", "fpm.conf", "-e", f"TEST_FOLDER={folder}"),
            listen=None,
        )
        try:
            yield server.wait_until_ready()
        finally:
            server.finish()


@pytest.fixture(scope="module")
def php_fpm(server):
    if PHP_FPM is None:
        pytest.skip("needs php-fpm")
    path = server.folder / "php.conf"
    path.write_text(POOL.format(folder=server.folder, name="php").replace("/proc/self/fd/2", "log"))
    with subprocess.Popen([PHP_FPM, "-n", "-F", "-R", "-p", server.folder, "-y", path]) as process:
        try:
            wait_until((server.folder / "php-status.sock").exists, "php-fpm to start")
            address = f"unix:{server.folder}/php.sock"
            wait_until(lambda: json.loads(ask(address, "/status?json").body)["idle processes"])
            yield address
        finally:
            process.terminate()


def ask(address, target, protocol="fastcgi"):
    with connect(address, protocol) as client:
        if protocol == "http":
            return client.get(target)
        script = {"SCRIPT_FILENAME": target.partition("?")[0]}
        return client.get(target, variables=script, keep=False)


def kind_of(text):
    kinds = {"integer": r"\d+", "decimal": r"\d+\.\d\d", "date": r"\d\d/\w+/[\d:]+ [+-]\d+"}
    return next((kind for kind, form in kinds.items() if re.fullmatch(form, text)), "text")


def json_shape(value):
    if isinstance(value, dict):
        return [(key, json_shape(each)) for key, each in value.items()]
    return list(map(json_shape, value)) if isinstance(value, list) else type(value)


def plain_shape(text):
    return [(line[:22], kind_of(line[22:])) for line in text.split("\n")]


SHAPES = {
    "": plain_shape,
    "json": lambda text: json_shape(json.loads(text)),
    "xml": lambda text: [(e.tag, kind_of(e.text or "")) for e in ElementTree.XML(text).iter()],
    "html": lambda text: [
        cell if tag == "th" else kind_of(cell)
        for tag, cell in re.findall("<(t[hd])>(.*?)</t[hd]>", text)
    ],
    "openmetrics": lambda text: re.findall(r"(?m)^# TYPE .*|^\w+(?= \d+$)|^# EOF", text),
}


@pytest.mark.parametrize("full", ["", "&full"])
@pytest.mark.parametrize("form", SHAPES)
def test_keys_order_and_types_are_php_fpms(server, php_fpm, form, full):
    ours, theirs = (ask(each, f"/status?{form}{full}") for each in (server.address, php_fpm))
    assert SHAPES[form](ours.text) == SHAPES[form](theirs.text)
    assert len(SHAPES[form](ours.text)) >= 14
    for name in ("content-type", "expires", "cache-control"):
        assert ours.header(name) == theirs.header(name)


@accounts.needs("cgi-fcgi")
@pytest.mark.parametrize("door", ["fpm.sock", "fpm-status.sock"])
def test_the_bare_request_of_health_check_scripts(server, door):
    def cgi_fcgi(path):
        command = [accounts.find_program("cgi-fcgi"), "-bind", "-connect", server.folder / door]
        variables = {"REQUEST_METHOD": "GET", "SCRIPT_NAME": path, "SCRIPT_FILENAME": path}
        return subprocess.check_output(
            command, env=variables, stdin=subprocess.DEVNULL, text=True, timeout=PATIENCE
        )

    after_the_head = cgi_fcgi("/status").split("\n")[4:]  # as php-fpm-healthcheck reads it
    assert after_the_head[0] == "pool:                 www"
    assert "total processes:      2" in after_the_head
    assert cgi_fcgi("/ping").split("\n")[4:] == ["pong"]


@pytest.mark.parametrize("protocol", ["http", "fastcgi"])
def test_the_status_address_serves_no_app(server, protocol):
    response = ask(f"unix:{server.folder}/fpm-status.sock", "/", protocol)
    assert (response.status, response.text) == (404, "File not found.\n")


def test_the_pages_are_not_counted(server):
    def accepted():
        return json.loads(ask(server.address, "/status?json", "http").body)["accepted conn"]

    wait_until(lambda: not server.status()["busy"])
    before = accepted()
    assert ask(server.address, "/ping", "http").text == "pong"
    assert accepted() == before


def test_a_full_pool_shows_its_queue_and_a_hostile_uri_as_text(server, cleanup):
    uri = '/<script>"x"&\\\x1b[2J\npool:forged'
    clients = [cleanup.enter_context(server.connect("fastcgi")) for _ in range(3)]
    cleanup.callback((server.folder / "go").touch)
    for client in clients:
        client.send("GET", "/?hold=go", variables={"REQUEST_URI": uri})

    def figures():
        page = json.loads(ask(server.address, "/status?json").body)
        return page["active processes"], page["idle processes"], page["listen queue"]

    wait_until(lambda: figures() == (2, 0, 1), "two running and one waiting")
    pages = {form: ask(server.address, f"/status?{form}&full").text for form in SHAPES}
    shown = uri.encode("unicode_escape").decode().replace("\\\\", "\\")
    assert json.loads(pages["json"])["processes"][0]["request uri"] == uri
    assert ElementTree.XML(pages["xml"]).findtext(".//request-uri") == shown
    assert f"<td>{html.escape(shown)}</td>" in pages["html"]
    assert f"request URI:          {shown}\n" in pages[""]

    (server.folder / "go").touch()
    assert [client.receive().status for client in clients] == [200] * 3
