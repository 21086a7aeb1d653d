import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fpm.report.status_page import render_ping, render_status
from tests.unit.fake_master import HOSTILE_URI, make_pool, make_worker

NOW = 1_700_000_100.0
PHP_FPM = shutil.which("php-fpm8.2") or shutil.which("/usr/sbin/php-fpm8.2")
CGI_FCGI = shutil.which("cgi-fcgi")


def body(pool, query):
    return render_status(pool, query, NOW)[1].decode()


@pytest.fixture(scope="module")
def php_fpm(tmp_path_factory):
    if not (PHP_FPM and CGI_FCGI):
        pytest.skip("php-fpm 8.2 or cgi-fcgi is not installed")
    folder = tmp_path_factory.mktemp("php")
    (folder / "conf").write_text(
        f"[global]\nerror_log={folder}/log\n[www]\nlisten={folder}/s\npm=static\n"
        "pm.max_children=1\npm.status_path=/status\nping.path=/ping\n"
    )

    def get(path, query=""):
        variables = dict.fromkeys(("SCRIPT_NAME", "SCRIPT_FILENAME"), path)
        variables |= {"REQUEST_METHOD": "GET", "QUERY_STRING": query}
        command = [CGI_FCGI, "-bind", "-connect", folder / "s"]
        answer = subprocess.check_output(command, env=variables, stdin=subprocess.DEVNULL)
        head, _, content = answer.partition(b"\r\n\r\n")
        return [line.split(": ") for line in head.decode().split("\r\n")], content

    command = [PHP_FPM, "-n", "-dexpose_php=0", "-F", "-O", "-R", "-y", folder / "conf"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("ready to handle" in line for line in server.stderr)
            yield get
        finally:
            server.terminate()


def shape(page):
    """A page without its figures, dates, prose and needless escapes."""
    headers, content = page
    text = content.decode().replace("\\/", "/")
    text = re.sub(r"\d+/\w+/\d+(:\d\d){3} [+-]\d{4}", "DATE", text)
    text = re.sub(r"# HELP .*\n|(?s:<!DOCTYPE.*</head>)", "", text)
    return sorted((name.lower(), value) for name, value in headers), re.sub(r"\d+", "0", text)


@pytest.mark.parametrize("full", ["", "&full"])
@pytest.mark.parametrize("form", ["a=json", "json=True", "xml&json", "html&xml", "openmetrics"])
def test_each_format_has_the_shape_of_php_fpms(php_fpm, form, full):
    query = form + full
    pool = make_pool(workers=[make_worker(0, "busy", f"/status?{query}")])
    assert shape(render_status(pool, query, NOW)) == shape(php_fpm("/status", query))


def test_ping_is_php_fpms(php_fpm):
    assert shape(render_ping("pong")) == shape(php_fpm("/ping"))


def test_the_counts_agree_with_the_rows():
    status = json.loads(body(make_pool(), "json&full"))
    rows = status.pop("processes")
    assert [row["state"] for row in rows] == ["Idle", "Running", "Running"]
    assert rows[0]["request duration"] == 1_500_000
    assert list(status.values())[2:] == [1_700_000_000, 99, 100, 3, 7, 4096, 1, 2, 3, 4, 17, 16]


def test_a_pool_with_no_workers_has_an_empty_list():
    assert json.loads(body(make_pool(workers=[]), "json&full"))["processes"] == []


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text(st.characters(exclude_categories=())))
@example(HOSTILE_URI)
def test_a_uri_stays_text_in_every_format(uri):
    pool, tame = (make_pool(workers=[make_worker(0, "busy", text)]) for text in (uri, "/"))
    ElementTree.fromstring(body(pool, "xml&full"))
    assert body(pool, "full").count("\n") == body(tame, "full").count("\n")
    for query in ("xml&full", "html&full"):
        assert body(pool, query).count("<") == body(tame, query).count("<")
    [row] = json.loads(body(pool, "json&full"))["processes"]
    assert json.dumps(row["request uri"]) == json.dumps(uri)
