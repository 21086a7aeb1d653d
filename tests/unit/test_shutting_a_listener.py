import errno
import select
import socket

from fpm.system.address import Address
from fpm.system.listeners import open_listener


def test_a_client_that_comes_after_the_last_accept_never_believes_it_is_connected(monkeypatch):
    listener = open_listener(Address("tcp", host="127.0.0.1"))
    accept = listener.accept
    with socket.socket() as late:
        late.setblocking(False)

        def accept_and_then_connect():
            descriptor = accept()
            late.connect_ex(listener.socket.getsockname())
            return descriptor

        monkeypatch.setattr(listener, "accept", accept_and_then_connect)
        assert listener.shut() == []
        listener.close()

        select.select([], [late], [], 30)
        # A proxy passes a refused POST to another server, but not one that was reset.
        assert late.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED
