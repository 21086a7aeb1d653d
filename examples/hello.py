"""The smallest useful WSGI app: `fpm serve examples.hello`."""

import os


def application(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain; charset=utf-8")])
    return [f"Hello from worker {os.getpid()}\n".encode()]
