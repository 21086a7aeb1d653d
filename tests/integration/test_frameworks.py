"""Real frameworks through real nginx, with the sites that the README and docs/nginx.md show."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote

import httpx
import pytest

from tests.apps.frameworks import FIRST, SECOND, digest
from tests.harness.nginx import Nginx, readme_site
from tests.harness.server import ROOT, Server
from tests.harness.waiting import PATIENCE
from tests.websocket_client import ask, websocket

UPSTREAM, *SITES = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/nginx.md").read_text(), re.S)
DOCUMENTED = dict(
    zip(["proxy_pass", "fastcgi_pass", "index.php", "uwsgi_pass"], SITES, strict=True)
)
PROTOCOLS = ["proxy_pass", "fastcgi_pass", "uwsgi_pass"]
ROUTES = ["readme", *DOCUMENTED]
APPS = {
    "django": "mysite.wsgi",
    "channels": "tests.apps.frameworks.django_additions:with_channels()",
    "flask": "tests.apps.frameworks.flask_site",
    "fastapi": "tests.apps.frameworks.fastapi_site:app",
}
DJANGO = {"DJANGO_SETTINGS_MODULE": "mysite.settings", "PYTHONPATH": str(ROOT)}
PASSWORD = "correct horse"


class Site:
    """One app, with an nginx for each route that is asked for."""

    def __init__(self, folder, app, cleanup):
        self._cleanup = cleanup
        self._fronts = {}
        self.server = Server(
            folder,
            *(app, "-w", 1, "--listen", f"uwsgi://{folder}/uwsgi.sock"),
            listen="unix",
            environ=DJANGO,
            trusted_proxies="unix",
        )
        cleanup.callback(self.server.finish)
        self.server.wait_until_ready()

    def front(self, route):
        if route not in self._fronts:
            address = self.server.addresses()[route == "uwsgi_pass"]
            site = DOCUMENTED.get(route) or readme_site(address.removeprefix("unix:"))
            upgrades = UPSTREAM[UPSTREAM.index("map ") :]
            self._fronts[route] = Nginx(self.server.folder, address, site=site, http=upgrades)
            self._cleanup.callback(self._fronts[route].finish)
        return self._fronts[route]

    def browser(self, route):
        return httpx.Client(
            base_url=self.front(route).url,
            headers={"Host": "localhost", "Origin": "http://localhost"},
            timeout=PATIENCE,
            trust_env=False,
            verify=False,  # there is no TLS here, and loading certificates is slow
        )


def start_django_project(folder):
    subprocess.run([sys.executable, "-m", "django", "startproject", "mysite", folder], check=True)
    with (folder / "mysite/urls.py").open("a") as urls:
        urls.write("from tests.apps.frameworks import django_additions\n")
        urls.write("urlpatterns += django_additions.urlpatterns\n")
    with (folder / "mysite/settings.py").open(
        "a"
    ) as settings:  # the stock hasher is slow by design
        settings.write("PASSWORD_HASHERS = ['django.contrib.auth.hashers.MD5PasswordHasher']\n")
    script = f"""
import django; django.setup()
from django.contrib.auth.models import User
from django.core.management import call_command
call_command("migrate", verbosity=0)
User.objects.create_superuser("ada", password={PASSWORD!r})
"""
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=os.environ | DJANGO, check=True)


@pytest.fixture(scope="module")
def sites():
    """Each app starts when a test first asks for it."""
    folder, started = Path(tempfile.mkdtemp(prefix="fpm-")), {}

    def site_of(name):
        if name not in started:
            (folder / name).mkdir()
            if name in ("django", "channels"):
                start_django_project(folder / name)
            started[name] = Site(folder / name, APPS[name], cleanup)
        return started[name]

    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder)
        yield site_of


@pytest.mark.parametrize("name", APPS)
def test_the_app_sees_the_url_and_the_client(sites, name):
    for route in ROUTES:
        with sites(name).browser(route) as browser:
            word, query, url, client = browser.get("/where/sm%C3%B6r?q=a%26b").json()
        assert (word, query, client) == ("smör", "a&b", "127.0.0.1"), route
        assert unquote(url) == "http://localhost/where/smör", route


@pytest.mark.parametrize("name", ["django", "channels"])
def test_django_admin_login(sites, name):
    for route in ROUTES:
        with sites(name).browser(route) as browser:
            form = browser.get("/admin/", follow_redirects=True)
            assert form.url.path == "/admin/login/", route
            token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', form.text)[1]
            fields = {"username": "ada", "password": PASSWORD, "csrfmiddlewaretoken": token}
            home = browser.post(form.url, data=fields, follow_redirects=True)
            assert "Site administration" in home.text, route


@pytest.mark.parametrize("route", PROTOCOLS)
@pytest.mark.parametrize("name", ["django", "flask", "fastapi"])
def test_a_100_mb_upload_arrives_whole(sites, name, route):
    content = [os.urandom(999_983)] * 101
    opening = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="big"\r\n\r\n'
    pieces = [opening, *content, b"\r\n--edge--\r\n"]
    headers = {
        "Content-Type": "multipart/form-data; boundary=edge",
        "Content-Length": str(sum(map(len, pieces))),
    }
    with sites(name).browser(route) as browser:
        assert browser.post("/upload", content=pieces, headers=headers).text == digest(content)


@pytest.mark.parametrize("name", ["django", "flask", "fastapi"])
def test_a_file_downloads_whole_or_in_part(sites, name):
    site, content = sites(name), os.urandom(3_000_001)
    (site.server.folder / "download").write_bytes(content)
    for route in PROTOCOLS:
        assert site.front(route).get("/download").body == content, route
        part = site.front(route).get("/download", headers={"Range": "bytes=1000-999999"})
        assert part.body == (content if name == "django" else content[1000:1_000_000]), route


@pytest.mark.parametrize("name", APPS)
def test_each_event_of_a_stream_arrives_before_the_next_is_made(sites, name):
    site = sites(name)
    for route in ROUTES:
        gate = site.server.folder / uuid.uuid4().hex
        with closing(HTTPConnection(site.front(route).address, timeout=PATIENCE)) as connection:
            connection.request("GET", f"/stream?until={gate.name}")
            response = connection.getresponse()
            assert response.read(len(FIRST)) == FIRST, route
            gate.touch()
            assert response.read() == SECOND, route


@pytest.mark.parametrize("name", ["channels", "fastapi"])
def test_websockets_pass_through_nginx(sites, name):
    site = sites(name)
    with websocket(site.front("proxy_pass"), "/socket") as client:
        assert ask(client, "smör") == "SMÖR"
        assert ask(client, "x" * 300_000) == "X" * 300_000
    assert client.close_code == 1000
    site.server.wait_for_log("the socket has closed")


@pytest.mark.parametrize(
    "name", ["bottle", "falcon", "falcon_asgi", "pyramid", "quart", "litestar"]
)
def test_other_frameworks_serve_a_request_with_a_body(folder, cleanup, name):
    site = Site(folder, f"tests.apps.frameworks.others:{name}()", cleanup)
    word = "smör" * 10_000
    body = json.dumps({"word": word}, ensure_ascii=False).encode()
    headers = {"Content-Type": "application/json"}
    for route in PROTOCOLS:
        assert site.front(route).request("POST", "/echo", body, headers).text == word, route
    transport = httpx.HTTPTransport(uds=site.server.address.removeprefix("unix:"), verify=False)
    with httpx.Client(transport=transport, timeout=PATIENCE) as client:
        chunks = iter([body[:9], body[9:]])
        assert client.post("http://localhost/echo", content=chunks, headers=headers).text == word
