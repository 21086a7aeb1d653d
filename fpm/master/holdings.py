"""The sockets and files that the settings name, which the master opens and keeps."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from fpm.config.errors import ConfigError
from fpm.config.settings import GlobalSettings, PoolSettings
from fpm.master.logs.error_log import configure_error_log, log
from fpm.master.logs.event_log import EventLog
from fpm.master.sockets import Door, Sockets
from fpm.system.daemon import PidFile, PidFileError
from fpm.system.listeners import Listener, ListenError, SocketAccess
from fpm.system.logfiles import open_log


class Holdings:
    """Whatever cannot be opened raises ConfigError, and leaves what was open as it was."""

    def __init__(self) -> None:
        self.access_logs: dict[str, int] = {}
        self.admin_listener: Listener | None = None
        self.events = EventLog()
        self._sockets = Sockets()
        self._pid_file: PidFile | None = None

    def open_for_pool(self, settings: PoolSettings) -> list[Door]:
        if settings.slowlog:
            with _opening("slowlog", settings.slowlog):
                os.close(open_log(settings.slowlog))
        if settings.access_log:
            self._open_access_log(settings.access_log)
        with _opening("listen", ""):
            return self._sockets.doors(settings)

    def open_for_master(self, settings: GlobalSettings) -> None:
        listener = None
        if (address := settings.admin_listen) is not None:
            with _opening("admin.listen", ""):
                listener = self._sockets.listener(address, "admin", -1, SocketAccess())
        with contextlib.ExitStack() as trial:
            if settings.event_log:  # so that the error log is not moved before this one fails
                with _opening("event_log", settings.event_log):
                    trial.callback(os.close, open_log(settings.event_log))
            _open_error_log(settings)
            self._open_event_log(settings)
        self.admin_listener = listener

    def write_pid_file(self, path: str) -> None:
        earlier = self._pid_file
        if path == (earlier.path if earlier else ""):
            return
        pid_file = PidFile(path) if path else None
        if pid_file is not None:
            with _opening("pid", path):
                pid_file.write()
        self._pid_file = pid_file
        if earlier is not None:
            earlier.remove()

    def reopen_logs(self, settings: GlobalSettings) -> None:
        with _logging_errors():
            _open_error_log(settings)
        with _logging_errors():
            self._open_event_log(settings)
        for path in list(self.access_logs):
            with _logging_errors():
                self._open_access_log(path)

    def _open_event_log(self, settings: GlobalSettings) -> None:
        with _opening("event_log", settings.event_log):
            self.events.open(settings.event_log)

    def _open_access_log(self, path: str) -> None:
        with _opening("access.log", path):
            descriptor = open_log(path)
        if path in self.access_logs:
            os.close(self.access_logs[path])
        self.access_logs[path] = descriptor

    def close_all_but(self, listeners: set[Listener], access_logs: Iterable[str]) -> None:
        admin = {self.admin_listener} if self.admin_listener else set()
        self._sockets.close_all_but(listeners | admin)
        for path in self.access_logs.keys() - set(access_logs):
            os.close(self.access_logs.pop(path))

    def close(self) -> None:
        self.admin_listener = None
        self.close_all_but(set(), ())
        self.write_pid_file("")
        self.events.close()


def _open_error_log(settings: GlobalSettings) -> None:
    with _opening("error_log", settings.error_log):
        configure_error_log(
            settings.error_log,
            settings.log_level,
            settings.log_limit,
            settings.syslog_ident,
            settings.syslog_facility,
        )


@contextlib.contextmanager
def _opening(directive: str, path: str) -> Iterator[None]:
    try:
        yield
    except (ListenError, PidFileError) as error:
        raise ConfigError(str(error)) from None
    except OSError as error:
        raise ConfigError(f"{directive}: cannot open {path}: {error.strerror}") from None


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        log.error("%s", error)
