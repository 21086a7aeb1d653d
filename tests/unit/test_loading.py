"""The forms of APP, and telling WSGI from ASGI."""

import functools
import sys

import pytest
from asgiref.wsgi import WsgiToAsgi
from sentry_sdk.integrations.asgi import SentryAsgiMiddleware
from sentry_sdk.integrations.wsgi import SentryWsgiMiddleware

from fpm.gateway.loading import LoadError, detect_interface, load

FILES = {
    "both.py": "application = lambda: 'application'\napp = lambda: 'app'",
    "short.py": "app = lambda: 'app'\nnumber = 3",
    "maker.py": "def make(word='made', times=1): return lambda: word * times",
    "shop/__init__.py": "app = lambda: 'package'",
    "shop/words.py": "WORD = 'relative'",
    "shop/web.py": "from .words import WORD\nclass site: app = lambda: WORD",
    "src/main.py": "import beside\napp = lambda: beside.WORD",
    "src/beside.py": "WORD = 'beside'",
    "deploy/shop.wsgi": "application = lambda: 'any suffix'",
    "site.py": "app = lambda: 'not the standard site'",
    "empty.py": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("both", "application"),
        ("both:app", "app"),
        ("short", "app"),
        ("shop.web:site.app", "relative"),
        ("maker:make()", "made"),
        ("maker:make('a:/b', times=2)", "a:/ba:/b"),
        ("short.py", "app"),
        ("./shop/web.py:site.app", "relative"),
        ("shop/__init__.py", "package"),
        ("src/main.py:app", "beside"),
        ("deploy/shop.wsgi", "any suffix"),
        ("site.py", "not the standard site"),
    ],
)
def test_each_form_finds_the_app(project, spec, expected):
    assert load(spec)() == expected


def test_a_file_is_the_module_that_the_app_itself_would_import(project):
    assert load("shop/web.py:site") is load("shop.web:site")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (":app", "not the name of a module"),
        ("shop.absent", "no module 'shop.absent'"),
        ("absent.py", "no file"),
        ("empty", "neither 'application' nor 'app'"),
        ("short:application", "did you mean 'app'"),
        ("site:app", r"has no 'app'.*\(in .*python3.*site.py"),
        ("short:number", "of type int"),
        ("maker:make(open('x'))", "literal arguments"),
        ("maker:make(colour=1)", "unexpected keyword"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(project, spec, cause):
    with pytest.raises(LoadError, match=cause):
        load(spec)


def wsgi(environ, start_response): ...


async def asgi(scope, receive, send): ...


class Iterated:
    def __init__(self, environ, start_response): ...


class Awaited:
    def __init__(self, scope, receive, send): ...


class Forwarder:
    async def __call__(self, *arguments): ...


@pytest.mark.parametrize(
    ("app", "interface"),
    [
        (wsgi, "wsgi"),
        (Iterated, "wsgi"),
        (lambda *arguments: None, "wsgi"),
        (lambda environ, start_response, extra=None: None, "wsgi"),
        (SentryWsgiMiddleware(wsgi), "wsgi"),
        (asgi, "asgi"),
        (Awaited, "asgi"),
        (Forwarder(), "asgi"),
        (functools.partial(Forwarder(), "bound"), "asgi"),
        (functools.wraps(asgi)(lambda *arguments: None), "asgi"),
        (lambda scope, receive, send: None, "asgi"),
        (WsgiToAsgi(wsgi), "asgi"),
        (SentryAsgiMiddleware(asgi), "asgi"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_interface_is_detected(app, interface):
    assert detect_interface(app, "m:app") == interface


@pytest.mark.parametrize("factory", [lambda: None, lambda config=None, debug=0: None, Forwarder])
def test_a_factory_without_its_brackets_is_not_served(factory):
    with pytest.raises(LoadError, match=r"write m:make\(\)"):
        detect_interface(factory, "m:make")


def test_what_is_neither_is_refused():
    with pytest.raises(LoadError, match="takes neither"):
        detect_interface(lambda scope: None, "m:app")
