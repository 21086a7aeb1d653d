"""A worker, as the master sees it."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Sequence
from math import inf
from time import monotonic
from typing import Protocol

from fpm.ipc.channel import DUMP_SIGNAL, Delivery
from fpm.ipc.messages import (
    Assign,
    Drain,
    DumpStacks,
    Endpoint,
    Exited,
    Fork,
    Hello,
    Kill,
    Message,
    ReplaceAccessLog,
    Stacks,
    Stop,
)
from fpm.ipc.scoreboard import Row
from fpm.ipc.snapshot import Stack
from fpm.master.child import Child
from fpm.master.generation import Generation
from fpm.master.timer import Timer
from fpm.system.linux import memory_file

KILL_GRACE = 5.0  # past its deadline, for a worker to cut its requests and shut the app down
STARTING_GRACE = 1.0  # for a worker that is no longer wanted, but may be nearly ready

_OVERDUE = "it did not exit by its deadline"
_STATUS_PATIENCE = 1.0  # for the template to say how a worker ended
_ANSWER_PATIENCE = 0.5
_DUMP_PATIENCE = 0.5
_MAX_DUMP = 256 * 1024
_DUMP_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Overseer(Protocol):
    def on_worker_start(self, worker: "WorkerProcess") -> None: ...

    def on_worker_message(self, worker: "WorkerProcess", message: Message) -> None: ...

    def on_worker_end(self, worker: "WorkerProcess", wait_status: int | None) -> None: ...


class WorkerProcess(Child):
    def __init__(
        self, overseer: Overseer, generation: Generation, slot: int, index: int, row: Row
    ) -> None:
        settings = generation.settings
        super().__init__(settings, generation.reaper, settings.catch_workers_output)
        self.generation = generation
        self.slot = slot
        self.index = index
        self.row = row
        self.started_at = time.time()
        self.is_ready = False
        self.is_retired = False  # it takes no more requests, even at a stop
        self.is_latecomer = False  # started during a stop
        self.retirement_reason = ""
        self.due: tuple[float, str] | None = None  # since when, and why
        self.draining_since: float | None = None
        self.deadline = inf
        self.slow_request = 0.0  # the start of the last one that was logged
        self._overseer = overseer
        self._template = generation.template
        self._stack_dump = -1
        self._answers: list[asyncio.Future[list[Stack]]] = []
        self._give_up = Timer(self._end_unseen)

    def fork(self, endpoints: list[Endpoint], descriptors: Sequence[int]) -> None:
        """Have the template fork it. May raise OSError."""
        assert self._template is not None
        try:
            self._stack_dump = memory_file("fpm-stacks")
            self.channel.send(Assign(endpoints), [self._stack_dump, *descriptors])
            with open(os.devnull, "wb") as null:
                output = self.output
                streams = [output.stdout, output.stderr] if output else [null.fileno()] * 2
                self._template.channel.send(Fork(self.index), [self.far_end.fileno(), *streams])
        except OSError:
            self.discard()
            raise
        self._template.workers.add(self)
        self.release_far_ends()

    def on_message(self, delivery: Delivery) -> None:
        message = delivery.message
        if isinstance(message, Hello):
            if not self.pid:
                self.know_pid(delivery.sender)
                self._overseer.on_worker_start(self)
                if self.failure:
                    self.kill(self.failure)
        elif isinstance(message, Stacks):
            for answer in self._answers:
                if not answer.done():
                    answer.set_result(message.stacks)
        elif self.pid:
            self._overseer.on_worker_message(self, message)

    def note_ready(self) -> None:
        self.is_ready = True
        self.kill_at(self.deadline + KILL_GRACE, _OVERDUE)

    def replace_access_log(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):  # it is exiting
            self.channel.send(ReplaceAccessLog(), [descriptor])

    def drain(self, deadline: float, keep_websockets: bool) -> None:
        self.is_retired = True
        self.channel.tell(Drain(deadline, keep_websockets))
        self._leave_by(deadline)

    def stop(self, deadline: float) -> None:
        self.channel.tell(Stop(deadline))
        self._leave_by(deadline)

    def _leave_by(self, deadline: float) -> None:
        self.draining_since = self.draining_since or monotonic()
        if deadline < self.deadline:
            self.deadline = deadline
            if self.is_ready or deadline < self.born + (self.settings.pm_start_timeout or inf):
                self.kill_at(deadline + KILL_GRACE, _OVERDUE)

    def kill(self, reason: str) -> None:
        super().kill(reason)
        if not self.pid and self._template is not None:
            self._template.channel.tell(Kill(self.index))
        self._give_up.bring_forward(monotonic() + KILL_GRACE)

    def on_silence(self) -> None:
        self._give_up.bring_forward(monotonic() + (_STATUS_PATIENCE if self.pid else 0))

    def _end_unseen(self) -> None:
        if self.pid:
            Child.kill(self, "")
        elif self._is_listening and self._template is not None:  # it has left the order unread
            self._template.kill("it did not fork")
        self.end(None)

    def on_end(self, wait_status: int | None) -> None:
        rebuilt = self.generation.template
        if self.pid and rebuilt is not None and rebuilt is not self._template:
            rebuilt.channel.tell(Exited(self.pid, wait_status or 0))  # for hook.child_exit
        self._overseer.on_worker_end(self, wait_status)

    def discard(self) -> None:
        super().discard()
        self._give_up.cancel()
        if self._template is not None:
            self._template.workers.discard(self)
        if self._stack_dump >= 0:
            os.close(self._stack_dump)
            self._stack_dump = -1

    async def stacks(self) -> list[Stack]:
        answer: asyncio.Future[list[Stack]] = asyncio.get_running_loop().create_future()
        self._answers.append(answer)
        self.channel.tell(DumpStacks())
        try:
            return await asyncio.wait_for(answer, _ANSWER_PATIENCE)
        except TimeoutError:
            return await self.stacks_by_signal()
        finally:
            self._answers.remove(answer)

    async def stacks_by_signal(self) -> list[Stack]:
        """For a worker whose watchdog cannot run, because a C call holds the GIL."""
        if self.has_ended or not self.is_ready:
            return []
        os.ftruncate(self._stack_dump, 0)
        os.lseek(self._stack_dump, 0, os.SEEK_SET)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, DUMP_SIGNAL)
        dump = b""
        give_up_at = monotonic() + _DUMP_PATIENCE
        while monotonic() < give_up_at:
            await asyncio.sleep(0.02)
            if self.has_ended:
                break
            earlier, dump = dump, os.pread(self._stack_dump, _MAX_DUMP, 0)
            if dump and dump == earlier:
                break
        stacks = _read_dump(dump.decode(errors="replace"))
        if stacks and (request := self.row.request(monotonic())):
            stacks[0].request = request[1]
        return stacks


def _read_dump(dump: str) -> list[Stack]:
    """Turn faulthandler's text into stacks, those that are inside the app first."""
    threads = [
        [f"{name}() {path}:{line}" for path, line, name in _DUMP_FRAME.findall(section)]
        for section in reversed(dump.split("\n\n"))
    ]
    threads = [
        frames for frames in threads if frames and "fpm/worker/watchdog.py" not in str(frames)
    ]
    threads.sort(key=lambda frames: "fpm/gateway/" not in str(frames))
    return [Stack("thread", None, frames) for frames in threads]
