"""What the test adds to a stock project named `mysite`: a few views, and Channels."""

from channels.generic.websocket import WebsocketConsumer
from channels.routing import ProtocolTypeRouter, URLRouter
from django.core.asgi import get_asgi_application
from django.http import FileResponse, HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from tests.apps.frameworks import STREAM_HEADERS, async_events, digest_of_file, events


def where(request, name):
    url = request.build_absolute_uri(request.path)
    return JsonResponse([name, request.GET["q"], url, request.META["REMOTE_ADDR"]], safe=False)


@csrf_exempt
def upload(request):
    return HttpResponse(digest_of_file(request.FILES["file"]))


def download(request):
    return FileResponse(open("download", "rb"))


def stream(request):
    source = async_events if hasattr(request, "scope") else events
    return StreamingHttpResponse(source(request.GET["until"]), headers=STREAM_HEADERS)


class Shouter(WebsocketConsumer):
    def receive(self, text_data=None, bytes_data=None):
        self.send(text_data.upper())

    def disconnect(self, code):
        print("the socket has closed")


urlpatterns = [
    path("where/<name>", where),
    path("upload", upload),
    path("download", download),
    path("stream", stream),
]


def with_channels():
    sockets = URLRouter([path("socket", Shouter.as_asgi())])
    return ProtocolTypeRouter({"http": get_asgi_application(), "websocket": sockets})
