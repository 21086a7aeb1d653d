"""One view behind the middleware of a stock project, which `bench.site` generates."""

# mypy: disable-error-code="import-untyped"

import importlib
import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, HttpResponse
from django.urls import path

from bench.apps.bare import BODY

os.environ["DJANGO_SETTINGS_MODULE"] = "stock.settings"
settings.DEBUG = False
settings.ALLOWED_HOSTS = ["localhost"]
app = get_wsgi_application()


def show(request: HttpRequest, page: str) -> HttpResponse:
    return HttpResponse(BODY)


importlib.import_module("stock.urls").urlpatterns.append(path("<path:page>", show))
