"""One version of a pool's code and settings, and the template that holds it."""

import os
from collections.abc import Callable
from math import inf
from time import monotonic

from fpm.config.settings import PoolSettings
from fpm.ipc.channel import Delivery
from fpm.ipc.messages import Exited, Load, Loaded, Preparation, Unshareable
from fpm.master.child import Child, Reaper
from fpm.master.launch import LaunchError, explain_access, identity_of, launch, pin_paths
from fpm.master.logs.error_log import pool_log
from fpm.policy.backoff import Backoff

_EXIT_SECONDS = 10.0  # for a template's exit handlers


class Template(Child):
    def __init__(self, generation: "Generation") -> None:
        settings = generation.settings
        super().__init__(settings, generation.reaper, catches_output=True)
        assert self.output is not None
        self.is_loaded = self.was_loaded = False
        self.unshareable: Unshareable | None = None
        self.workers: set[Child] = set()
        self._generation = generation
        try:
            pid = launch(settings, self.far_end.fileno(), self.output.stdout, self.output.stderr)
        except LaunchError:
            self.discard()
            raise
        self.know_pid(pid)
        self.release_far_ends()
        is_dumpable = settings.process_dumpable or identity_of(settings).uid == os.geteuid()
        self.channel.tell(
            Load(settings, generation.preparation, generation.stop_timeout, is_dumpable)
        )

    def on_message(self, delivery: Delivery) -> None:
        match delivery.message:
            case Loaded() if not self.was_loaded:
                self.is_loaded = self.was_loaded = True
                self.kill_at(inf, "")
                self._generation.on_template_loaded()
            case Unshareable() as unshareable:
                self.unshareable = unshareable
            case Exited(pid, wait_status):
                self._note_exit(pid, wait_status)

    def _note_exit(self, pid: int, wait_status: int) -> None:
        for worker in list(self.workers):
            if not worker.pid:
                worker.read_messages()  # its first may not have been read yet
            if worker.pid == pid:
                worker.end(wait_status)

    def on_silence(self) -> None:
        self.is_loaded = False
        self.kill_at(monotonic() + _EXIT_SECONDS, "it did not exit")

    def dismiss(self) -> None:
        """Let it run its exit handlers, which it does once its last worker has gone."""
        if self.is_loaded:
            self.stop_listening()
            self.on_silence()
        elif not self.was_loaded:
            self.kill("no longer needed")

    def on_end(self, wait_status: int | None) -> None:
        self._generation.on_template_end(self, wait_status or 0)


def _most_preparation(settings: PoolSettings) -> Preparation:
    if settings.preload == "no":
        return "nothing"
    # A request may need what the hook makes.
    return "import" if settings.hook_after_fork else "warm up"


class Generation:
    def __init__(
        self,
        number: int,
        settings: PoolSettings,
        stop_timeout: float,
        reaper: Reaper,
        on_change: Callable[[], None],
    ) -> None:
        self.number = number
        self.settings = pin_paths(settings)
        self.stop_timeout = stop_timeout
        self.reaper = reaper
        self.on_change = on_change
        self.preparation = _most_preparation(settings)
        self.template: Template | None = None
        self.backoff = Backoff()
        self.failure = ""  # the latest
        self.is_proven = False  # a worker of it has become ready
        self.is_dismissed = False
        self._log = pool_log(settings.name)

    @property
    def can_fork(self) -> bool:
        return self.template is not None and self.template.is_loaded

    def keep_template(self, now: float) -> float:
        """Start a template if there is none, and return when to be called again."""
        if self.template is None and now >= self.backoff.retry_at:
            try:
                self.template = Template(self)
            except (LaunchError, OSError) as error:
                self._fail_to_load(str(error))
        return inf if self.template is not None else self.backoff.retry_at

    def dismiss(self) -> None:
        self.is_dismissed = True
        if self.template is not None:
            self.template.dismiss()

    def fail(self, text: str) -> None:
        """Note that the app did not load or start. Only news is logged."""
        text += explain_access(self.settings)
        if text != self.failure:
            self.failure = text
            self._log.error("%s", text)
        self.on_change()

    def _fail_to_load(self, text: str) -> None:
        self.backoff = self.backoff.after_failed_start(self.settings, monotonic())
        self.fail(text)

    def on_template_loaded(self) -> None:
        if self.is_proven:
            self.failure = ""
        self.on_change()

    def on_template_end(self, template: Template, wait_status: int) -> None:
        self.template = None
        ending = template.describe_exit(wait_status)
        if self.is_dismissed:
            pass
        elif template.was_loaded:
            self._log.warning(
                "the template (pid %d) %s; its workers serve on", template.pid, ending
            )
            now = monotonic()
            self.backoff = self.backoff.after_crash(now - template.born, self.settings, now)
        elif template.unshareable is not None and self.preparation != "nothing":
            self._prepare_less(template.unshareable)
        elif template.failure:
            self._fail_to_load(template.failure)
        else:
            text = f"the template {ending} before the app had loaded"
            if os.WIFEXITED(wait_status):
                python = self.settings.python
                text += f"; the log has its output (is this version of fpm installed for {python}?)"
            self._fail_to_load(text)
        self.on_change()

    def _prepare_less(self, unshareable: Unshareable) -> None:
        if unshareable.made_by == "warm up" and self.preparation == "warm up":
            self.preparation = "import"
            self._log.notice(
                "warmup[] leaves %s, which workers must not share, so each worker warms up "
                "itself; close it after the request to save memory",
                unshareable.finding,
            )
        else:
            self.preparation = "nothing"
            self._log.notice(
                "importing the app leaves %s, which workers must not share, so each worker "
                "imports the app itself; to save memory, make it on first use or in "
                "hook.after_fork",
                unshareable.finding,
            )
