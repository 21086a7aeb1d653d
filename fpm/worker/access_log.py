"""Writing the access log: whole lines, a few at a time, straight from each worker."""

import os
from math import inf
from select import PIPE_BUF

from fpm.gateway.exchange import Exchange
from fpm.worker.access_format import compile_format
from fpm.worker.post import Post

_FLUSH_DELAY = 0.01


class AccessLog:
    def __init__(self, descriptor: int, post: Post) -> None:
        self._descriptor = descriptor
        self._channel = post.channel
        self._format = compile_format(post.settings)
        self._suppressed = frozenset(post.settings.access_suppress_path)
        self._buffer = bytearray()
        self._flush_at = inf
        self._is_failing = False

    def add(self, exchange: Exchange, status: int, now: float) -> float:
        """Return when the line should be flushed."""
        if exchange.request.script in self._suppressed and _is_routine(exchange, status):
            return self._flush_at
        line = self._format(exchange, status, now - exchange.began).encode()
        # Up to PIPE_BUF, a write is not mixed with another worker's, even on a pipe.
        if len(self._buffer) + len(line) >= PIPE_BUF:
            self.flush()
        if not self._buffer:
            self._flush_at = now + _FLUSH_DELAY
        self._buffer += line[: PIPE_BUF - 1] + b"\n"
        return self._flush_at

    def flush_if_due(self, now: float) -> float:
        if now >= self._flush_at:
            self.flush()
        return self._flush_at

    def flush(self) -> None:
        lines, self._buffer, self._flush_at = self._buffer, bytearray(), inf
        if not lines:
            return
        try:
            # After a failure, the last line may have been cut.
            lines = bytearray(b"\n") + lines if self._is_failing else lines
            self._is_failing = os.write(self._descriptor, lines) < len(lines)
        except OSError as error:
            if not self._is_failing:
                self._channel.log("warning", f"cannot write the access log: {error.strerror}")
            self._is_failing = True

    def replace(self, descriptor: int) -> None:
        self.flush()
        os.close(self._descriptor)
        self._descriptor = descriptor


def _is_routine(exchange: Exchange, status: int) -> bool:
    request = exchange.request
    is_plain = request.method in ("GET", "HEAD") and not request.query and not request.length
    return is_plain and 200 <= status < 300
