import pytest

from tests.integration.conformance.pairings import chunked, head

SITE = """
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
urlpatterns = [path("", lambda request: HttpResponse(request.POST["name"]))]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
"""


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_a_chunked_form_fills_djangos_post(serve, nginx, folder, gateway):
    (folder / "forms.py").write_text(SITE)
    server = serve(f"forms:{gateway}", "--workers", 1, listen="unix")
    unbuffered = nginx(server.address, "fastcgi", http="fastcgi_request_buffering off;")
    request = head("Content-Type: application/x-www-form-urlencoded", "Transfer-Encoding: chunked")

    for front in (server, unbuffered):
        with front.connect() as client:
            client.socket.sendall(request + chunked(b"name=", b"x" * 20_000))
            assert client.receive().body == b"x" * 20_000
