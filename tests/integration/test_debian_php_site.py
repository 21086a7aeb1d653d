"""Debian's php-fpm.conf, www.conf and nginx snippet, unedited, in front of Django."""

import json
import pwd
import socket
import subprocess
from pathlib import Path

import pytest

from tests.harness import accounts
from tests.harness.clients import connect
from tests.harness.server import Server
from tests.harness.waiting import PATIENCE, wait_until

MAIN_FILE = max(Path("/etc/php").glob("*/fpm/php-fpm.conf"), default=None)
pytestmark = [accounts.needs_root, pytest.mark.skipif(not MAIN_FILE, reason="needs php-fpm")]
installation = accounts.installation

SITE = """
import os
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path, reverse

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="x", USE_I18N=False)

def page(request, name="home"):
    facts = {"name": name, "uid": os.getuid(), "link": reverse("shop", args=["x"])}
    return JsonResponse(facts | {"get": request.GET.dict(), "post": request.POST.dict()})

urlpatterns = [path("", page), path("shop/<name>/", page, name="shop")]
application = get_wsgi_application()
"""

# The files name /run/php and /var/log, so fpm gets its own of each.
PRIVATE_MOUNTS = 'mount --bind run /run && mount --bind log /var/log && exec "$@"'


@pytest.fixture(scope="module")
def site(installation):
    with accounts.public_folder() as name:
        folder = Path(name)
        for each in ("run/php", "log", "html"):
            (folder / each).mkdir(parents=True)
        (folder / "html/index.php").touch()
        (folder / "mysite.py").write_text(SITE)
        command = (*accounts.unshare("--mount"), "sh", "-c", PRIVATE_MOUNTS, "sh")
        server = Server(
            folder,
            *("mysite", "--nodaemonize", "--fpm-config", MAIN_FILE),  # as in Debian's unit
            listen=None,
            command=(*command, *installation.command),
        )
        try:
            wait_until(lambda: "ready to handle" in error_log(folder) or server.process.poll())
            yield folder
        finally:
            print(error_log(folder))
            server.finish()
        assert not list(folder.glob("run/php/*"))


def error_log(folder):
    return "".join(path.read_text() for path in folder.glob("log/php*-fpm.log"))


def socket_of(folder):
    [path] = folder.glob("run/php/php*-fpm.sock")
    return path


def assert_serves_django(address):
    def ask(*arguments, **options):
        with connect(address) as client:
            response = client.request(*arguments, **options)
        assert response.status == 200, response.body
        return json.loads(response.body)

    common = {"uid": pwd.getpwnam("www-data").pw_uid, "link": "/shop/x/", "get": {}, "post": {}}
    assert ask("GET", "/") == common | {"name": "home"}
    assert ask("GET", "/shop/%C3%B6%20l/?a=1") == common | {"name": "ö l", "get": {"a": "1"}}
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    posted = ask("POST", "/shop/a/", b"b=" + b"2" * 100_000, form)
    assert posted == common | {"name": "a", "post": {"b": "2" * 100_000}}
    with connect(address) as client:
        assert client.get("/nothing").status == 404


def test_the_socket_and_the_pid_file_are_where_php_fpm_has_them(site):
    assert (socket_of(site).owner(), socket_of(site).group()) == ("www-data", "www-data")
    assert socket_of(site).stat().st_mode & 0o777 == 0o660
    [pid_file] = site.glob("run/php/php*-fpm.pid")
    assert f"pid {pid_file.read_text()}" in error_log(site)
    assert "WARNING" not in error_log(site)


def test_nginx_serves_django_through_the_php_snippet(site, nginx):
    snippet = Path("/etc/nginx/snippets/fastcgi-php.conf").read_text()
    snippet = snippet.replace("include ", "include /etc/nginx/")  # this nginx has another prefix
    proxy = nginx(
        f"unix:{socket_of(site)}",
        keepalive=False,
        user="www-data",
        site=rf"""
            root {site}/html; index index.php;
            location / {{ try_files $uri $uri/ /index.php$is_args$args; }}
            location ~ \.php$ {{ {snippet} fastcgi_pass app; }}
        """,
    )
    assert_serves_django(proxy.address)


@accounts.needs("apache2")
@pytest.mark.parametrize(
    "route",
    [
        'FallbackResource /index.php\n<FilesMatch "\\.php$">\nSetHandler "proxy:{}"\n</FilesMatch>',
        'ProxyPass / "{}/"',
    ],
    ids=["SetHandler", "ProxyPass"],
)
def test_apache_serves_django_through_mod_proxy_fcgi(site, folder, cleanup, route):
    modules = ("mpm_event", "authz_core", "dir", "proxy", "proxy_fcgi")
    loads = (f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so" for name in modules)
    # Apache cannot inherit a socket. This one is bound and never listens, which keeps the port.
    reservation = cleanup.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    address = "{}:{}".format(*reservation.getsockname())
    lines = [
        *loads,
        *(f"Listen {address}", "ServerName localhost", "User www-data", "Group www-data"),
        *("PidFile apache.pid", "ErrorLog apache.log", "DefaultRuntimeDir .", "StartServers 1"),
        *(f"DocumentRoot {site}/html", "DirectoryIndex index.php"),
        route.format(f"unix:{socket_of(site)}|fcgi://localhost"),
    ]
    (folder / "apache.conf").write_text("\n".join(lines) + "\n")
    command = [accounts.find_program("apache2"), "-d", folder, "-f", "apache.conf", "-DFOREGROUND"]
    apache = subprocess.Popen(command, start_new_session=True)  # it signals its process group
    cleanup.callback(apache.wait, PATIENCE)
    cleanup.callback(apache.terminate)
    wait_until((folder / "apache.pid").exists, "Apache to start")

    assert_serves_django(address)
