"""nginx sites written for php-fpm, unchanged."""

from dataclasses import replace

import pytest

from tests.integration.conformance.pairings import answer, chunked, head, over

pytestmark = over(["fastcgi"], ["wsgi", "asgi"])

PASS = "include /etc/nginx/fastcgi_params; fastcgi_pass app;"
# Debian's snippets/fastcgi-php.conf
PHP = r"""location ~ \.php(/|$) {
    fastcgi_split_path_info ^(.+?\.php)(/.*)$;
    try_files $fastcgi_script_name =404;
    set $path_info $fastcgi_path_info;
    fastcgi_param PATH_INFO $path_info;
    fastcgi_index index.php;
    include /etc/nginx/fastcgi.conf;
    fastcgi_pass app;
}"""

AT_ROOT = {
    "/": ("", "/"),
    "/a/b": ("", "/a/b"),
    "/a/": ("", "/a/"),
    "/c%20d/%C3%B6%3F%25": ("", "/c d/ö?%"),
    "/a//b/../c/.": ("", "/a/c/"),
}
IN_BLOG = {"/blog/": ("/blog", "/"), "/blog/a/b": ("/blog", "/a/b")}

SITES = {
    "plain": (f"location / {{ {PASS} }}", AT_ROOT | {"/a.php": ("", "/a.php")}),
    "fastcgi_index": (f"location / {{ fastcgi_index index.php; {PASS} }}", AT_ROOT),
    "path_info": (f"location / {{ {PASS} fastcgi_param PATH_INFO $uri; }}", AT_ROOT),
    "try_files": (
        "index index.php; location / { try_files $uri $uri/ /index.php?$query_string; }" + PHP,
        AT_ROOT | {"/index.php/a": ("/index.php", "/a")},
    ),
    "rewrite": ("location / { try_files $uri /index.php$uri$is_args$args; }" + PHP, {
        "/a/b": ("", "/a/b")
    }),
    "subfolder": ("location /blog/ { try_files $uri /blog/index.php?$args; }" + PHP, IN_BLOG),
    "split": (
        f"location /blog/ {{ fastcgi_split_path_info ^(/blog)(.*)$; {PASS}"
        "fastcgi_param PATH_INFO $fastcgi_path_info; }",
        IN_BLOG,
    ),
    "script_name": (f"location /blog/ {{ {PASS} fastcgi_param SCRIPT_NAME /blog; }}", IN_BLOG),
}  # fmt: skip


@pytest.fixture
def site(fleet, pairing):
    root = fleet.folder / "www"
    (root / "blog").mkdir(parents=True, exist_ok=True)
    (root / "index.php").touch(), (root / "blog/index.php").touch()
    on_unix = replace(pairing, address=pairing.server.address)
    return lambda text: fleet.behind_nginx(on_unix, site=f"root {root}; {text}", keepalive=False)


@pytest.mark.parametrize("name", SITES)
def test_the_app_sees_the_path_that_was_asked_for(site, name):
    text, expected = SITES[name]
    for target, place in expected.items():
        seen = site(text).sees("POST", f"{target}?q=%20", b"body")
        assert (seen["mount"], seen["path"]) == place, target
        assert (seen["method"], seen["query"], seen["body"]) == ("POST", b"q=%20", b"body")


def test_a_variable_that_is_set_again_takes_the_last_value(site):
    again = "fastcgi_param HTTP_HOST $host; fastcgi_param HTTP_HOST $http_host;"
    proxy = site(f"location / {{ {PASS} {again} fastcgi_param REMOTE_ADDR 192.0.2.1; }}")
    seen = proxy.sees(headers={"Host": "a.test:81"})
    assert (seen["headers"]["host"], seen["client"]) == ("a.test:81", "192.0.2.1")


def test_a_site_with_no_name_does_not_show_the_sockets_path(site):
    seen = site(SITES["plain"][0]).sees()["native"]
    assert (seen.get("SERVER_NAME") or seen["server"][0]) == "localhost"


@pytest.mark.parametrize("buffering", ["on", "off"])
def test_a_chunked_body_arrives_whole(site, buffering):
    proxy = site(f"location / {{ {PASS} fastcgi_request_buffering {buffering}; }}")
    request = head("Transfer-Encoding: chunked") + chunked(b"a" * 50_000, b"b")
    assert answer(proxy.send_raw(request))["body"] == b"a" * 50_000 + b"b"
