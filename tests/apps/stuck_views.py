"""The stuck app's `await` and `sleep`, as an async and a plain view of real frameworks."""

from urllib.parse import parse_qsl

from tests.apps.stuck import arrive, stuck_in_await, stuck_in_sleep

urlpatterns = []


def _routed_by_way(app):
    async def route(scope, receive, send):
        if scope["type"] == "http":
            way = dict(parse_qsl(scope["query_string"].decode()))["by"]
            await app(scope | {"path": f"/{way}"}, receive, send)

    return route


def fastapi_app():
    from fastapi import FastAPI

    app = FastAPI()

    @app.middleware("http")
    async def run_in_another_task(request, call_next):
        return await call_next(request)

    @app.get("/await")
    async def async_view(stick: str):
        await stuck_in_await(arrive(stick))

    @app.get("/sleep")
    def plain_view(stick: str):
        stuck_in_sleep(arrive(stick))

    return _routed_by_way(app)


def django_app():
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import HttpResponse
    from django.urls import path

    async def async_view(request):
        await stuck_in_await(arrive(request.GET["stick"]))
        return HttpResponse()

    def plain_view(request):
        stuck_in_sleep(arrive(request.GET["stick"]))
        return HttpResponse()

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    urlpatterns.extend([path("await", async_view), path("sleep", plain_view)])
    return _routed_by_way(get_asgi_application())
