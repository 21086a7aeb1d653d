"""Who may connect to the admin API, and how many at once."""

import asyncio
import socket
from contextlib import suppress

import h11

from fpm.master.admin.exchange import Exchange, Refusal, Reply
from fpm.master.admin.routes import Routes
from fpm.master.controls import Controls
from fpm.system.control_socket import bind_control_socket, is_operator

MAX_CONNECTIONS = 64  # for operators, and as many again for strangers
ACCEPT_PAUSE = 0.1


class _Room:
    """A bounded set of connections. A newcomer displaces the oldest, so none can hog it."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[None], None] = {}

    def enter(self, task: asyncio.Task[None]) -> None:
        if len(self._tasks) >= MAX_CONNECTIONS:
            oldest = next(iter(self._tasks))
            self.leave(oldest)
            oldest.cancel()
        self._tasks[task] = None
        task.add_done_callback(self.leave)

    def leave(self, task: asyncio.Task[None]) -> None:
        self._tasks.pop(task, None)

    def clear(self) -> None:
        for task in self._tasks:
            task.cancel()


class AdminServer:
    """Every method is to be called inside the running loop."""

    def __init__(self, controls: Controls) -> None:
        self._routes = Routes(controls)
        self._control: socket.socket | None = None
        self._public: socket.socket | None = None
        self._token = b""
        self._operators = _Room()
        self._strangers = _Room()

    def start(self) -> None:
        self._control = bind_control_socket()
        self._watch(self._control)

    def listen_on(self, sock: socket.socket | None, token: str) -> None:
        """Serve on `sock` in place of the last one. The caller still owns and closes it."""
        self._release(self._public)
        self._token = token.encode()
        self._public = None
        if sock is not None:
            self._public = sock.dup()
            self._watch(self._public)

    def close(self) -> None:
        self.listen_on(None, "")
        self._release(self._control)
        self._control = None
        self._operators.clear()
        self._strangers.clear()

    def _watch(self, listener: socket.socket) -> None:
        if listener in (self._control, self._public):
            listener.setblocking(False)
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _release(self, listener: socket.socket | None) -> None:
        if listener is not None:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()

    def _accept(self, listener: socket.socket) -> None:
        """Take one connection for each turn of the loop, so that a flood starves nothing."""
        loop = asyncio.get_running_loop()
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # out of descriptors: the listener stays readable, so do not spin
            loop.remove_reader(listener)
            loop.call_later(ACCEPT_PAUSE, self._watch, listener)
            return
        trusted = is_operator(sock)
        if listener is self._control and not trusted:
            sock.close()
            return
        sock.setblocking(False)
        task = loop.create_task(self._serve(Exchange(sock), trusted))
        task.add_done_callback(lambda _: sock.close())
        (self._operators if trusted else self._strangers).enter(task)

    async def _serve(self, exchange: Exchange, trusted: bool) -> None:
        with suppress(OSError):  # the client left, or was too slow
            try:
                reply = await self._reply(exchange, trusted)
            except Refusal as refusal:
                reply = refusal.reply
            await exchange.answer(reply)

    async def _reply(self, exchange: Exchange, trusted: bool) -> Reply:
        request = await exchange.read_head()
        path, _, query = request.target.decode().partition("?")
        if path.startswith("/admin/") and not trusted:
            self._check_token(request)
            task = asyncio.current_task()
            assert task is not None
            self._strangers.leave(task)
            self._operators.enter(task)
        body = await exchange.read_body()
        return await self._routes.answer(request.method.decode(), path, query, body)

    def _check_token(self, request: h11.Request) -> None:
        import hmac  # on use, since it loads OpenSSL

        if not self._token:
            raise Refusal(403, "/admin/ is off on this socket, since admin.token is not set")
        scheme, _, token = dict(request.headers).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            challenge = [("WWW-Authenticate", "Bearer")]
            raise Refusal(401, "send admin.token as Authorization: Bearer TOKEN", challenge)
