"""An app, as `wsgi` and as `asgi`, that reports what its process is and what it may do.

GET /                   who and where it is
GET /open?PATH          "allowed", or the error's name; likewise:
GET /connect?SOCKET, /signal?PID, /command?ABSTRACT_SOCKET, /import?MODULE
"""

import errno
import json
import os
import resource
import socket
import sys

UID_AT_IMPORT, GROUPS_AT_IMPORT = os.getresuid(), os.getgroups()


def _facts(_):
    return {
        "pid": os.getpid(),
        "uids": UID_AT_IMPORT,
        "gids": os.getresgid(),
        "groups": GROUPS_AT_IMPORT,
        "prefix": sys.prefix,
        "cwd": os.getcwd(),
        "root": sorted(os.listdir("/")),
        "environ": dict(os.environ),
        "priority": os.getpriority(os.PRIO_PROCESS, 0),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "core": resource.getrlimit(resource.RLIMIT_CORE),
    }


def _connect(path):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(path)


def _command(name):
    """Order a recycle on the abstract socket of this name."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(f"\0{name}")
        try:
            sock.sendall(b"POST /admin/recycle HTTP/1.1\r\nHost: fpm\r\n\r\n")
            return sock.recv(100).decode() or "no answer"
        except ConnectionError:
            return "no answer"


_ACTIONS = {
    "/": _facts,
    "/open": lambda path: os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK)),
    "/connect": _connect,
    "/signal": lambda pid: os.kill(int(pid), 0),
    "/command": _command,
    "/import": lambda name: __import__(name).NAME,
}


def _answer(path, query):
    try:
        outcome = _ACTIONS[path](query) or "allowed"
    except OSError as error:
        outcome = errno.errorcode[error.errno]
    except ImportError:
        outcome = "missing"
    return json.dumps(outcome).encode()


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [_answer(environ["PATH_INFO"], environ["QUERY_STRING"])]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        body = _answer(scope["path"], scope["query_string"].decode())
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})
