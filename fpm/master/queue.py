"""The connections that a pool's workers cannot take just now.

A worker passes on a connection when it retires, or when it is busy and the connection has a
request. The master also accepts what no worker does. It parks those that are idle, and keeps
those with a request in order, within `queue.capacity` and `queue.timeout`.
"""

import asyncio
import select
import socket
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from math import inf
from time import monotonic

from fpm.config.settings import PoolSettings
from fpm.ipc import handoff
from fpm.ipc.handoff import MAX_INLINE, PATIENCE, Handoff
from fpm.ipc.scoreboard import AVAILABLE, HELD, INFLIGHT, MASTER_ROW, QUEUED, SPOOLED, Scoreboard
from fpm.master.feed import Feed
from fpm.master.ledger import Ledger
from fpm.master.replies import Replies
from fpm.master.timer import Timer
from fpm.system.descriptors import await_events, borrowed_socket, first_scarce_descriptor

TICK = 0.005

_REVIEW_INTERVAL = 0.25  # between looks for clients that have left a feed which stands still
_LAST_CALL = 1.0
_BATCH = 256
_REFUSALS_WHEN_SHORT = 16
_PEEK = 16 * 1024


class Queue:
    def __init__(
        self,
        settings: PoolSettings,
        scoreboard: Scoreboard,
        ledger: Ledger,
        replies: Replies,
        on_change: Callable[[], None],
    ) -> None:
        self.settings = settings
        self.closed_reason = ""  # if set, why every request is refused
        self.concurrency = 1  # of each worker; 0 for no limit
        self.feed = Feed()
        self._returns, self.returns_inlet = handoff.open_conveyor()
        self._scoreboard = scoreboard
        self._cells = scoreboard.row(MASTER_ROW).cells
        self._ledger = ledger
        self._replies = replies
        self._on_change = on_change
        self._behind_feed: OrderedDict[int, Handoff] = OrderedDict()
        self._parked: dict[int, Handoff] = {}
        self._spooled = 0
        self._park_until = inf
        self._seen_at = self._moved_at = self._reviewed_at = 0.0
        self._scarce_descriptor = first_scarce_descriptor()
        self._ticker = Timer(self._tick)
        self._sweeper = Timer(self._sweep_parked)
        self._epoll = select.epoll()
        loop = asyncio.get_running_loop()
        loop.add_reader(self._epoll, self._on_client_events)
        loop.add_reader(self._returns, self.refresh)

    @property
    def depth(self) -> int:
        return len(self.feed) + len(self._behind_feed)

    @property
    def held(self) -> int:
        return self.depth + len(self._parked)

    def oldest_wait(self, now: float) -> float:
        return now - (self.feed.oldest_since or now)

    def admit(self, arrivals: Iterable[Handoff]) -> None:
        self._note_taken(self.feed.taken())
        for arrival in arrivals:
            self._admit(arrival)
        self._publish()

    def admit_some(self, arrivals: Iterable[Handoff]) -> None:
        """Leave the rest for later if descriptors are short.

        A refusal keeps its descriptor until the loop's next turn, and the kernel drops a passed
        connection that finds no free number.
        """

        def while_there_is_room() -> Iterator[Handoff]:
            for arrival in islice(arrivals, _BATCH):
                yield arrival
                if arrival.connection >= self._scarce_descriptor + _REFUSALS_WHEN_SHORT:
                    return

        self.admit(while_there_is_room())

    def catch_up(self) -> None:
        """Bring `depth` up to date."""
        if self.depth:
            self.admit(())

    def refresh(self) -> None:
        """Catch up with what workers have passed on and taken."""
        self.admit_some(iter(lambda: handoff.receive(self._returns), None))

    def _admit(self, arrival: Handoff) -> None:
        parcel = arrival.parcel
        if parcel.awaits_page:
            self._replies.serve_page(arrival)
        elif parcel.awaits_worker:
            self._enqueue(arrival)
        else:
            self._look_at(arrival)

    def _look_at(self, arrival: Handoff) -> None:
        """Queue a connection if its client has sent a request's head, and otherwise park it."""
        parcel = arrival.parcel
        try:
            data, is_partial = self._read_ahead(arrival)
        except BlockingIOError:
            self._park(arrival)
            return
        except OSError:
            data, is_partial = b"", False
        if not data:
            arrival.close()
        elif is_partial:
            self._park(arrival)
        elif not parcel.decoder and self._replies.asks_for_page(parcel, data):
            self._replies.serve_page(arrival)
        else:
            parcel.since = max(parcel.since, monotonic() - TICK)
            self._enqueue(arrival)

    def _read_ahead(self, arrival: Handoff) -> tuple[bytes, bool]:
        """What the client has sent so far, and whether that is only part of a head.

        A head that comes in parts is gathered here, so that it takes no place in the queue.
        """
        parcel = arrival.parcel
        with borrowed_socket(arrival.connection) as sock:
            if not (unread := sock.recv(_PEEK, socket.MSG_PEEK | socket.MSG_DONTWAIT)):
                return b"", False
            data = parcel.data + unread
            if parcel.decoder or arrival.file is not None or len(data) > MAX_INLINE:
                return data, False
            is_partial = self._replies.is_partial_head(parcel, data)
            if is_partial and not parcel.data:
                parcel.deadline = monotonic() + (self.settings.request_read_timeout or inf)
            if is_partial or parcel.data:
                parcel.data += sock.recv(len(unread), socket.MSG_DONTWAIT)
        return data, is_partial

    def _park(self, arrival: Handoff) -> None:
        parcel = arrival.parcel
        if arrival.connection >= self._scarce_descriptor:
            parcel.since = monotonic()
            self._enqueue(arrival)  # a worker may have room for it
            return
        if not parcel.decoder:
            parcel.deadline = min(self._park_until, parcel.deadline)
        self._hold(self._parked, arrival, select.EPOLLIN)
        self._sweeper.bring_forward(parcel.deadline)

    def _enqueue(self, arrival: Handoff) -> None:
        capacity = self.settings.queue_capacity or inf
        if self.closed_reason:
            self._refuse(arrival, 503, self.closed_reason)
        elif self.depth >= capacity and self.depth >= capacity + self._free_places():
            self._refuse(arrival, 503, "the queue is full")
        elif self._behind_feed or not self.feed.put(arrival):
            if arrival.connection >= self._scarce_descriptor:
                self._refuse(arrival, 503, "the queue is out of file descriptors")
            else:
                self._hold(self._behind_feed, arrival, arrival.parcel.departure_events)

    def _refuse(self, arrival: Handoff, status: int, reason: str) -> None:
        self._ledger.note_refusal(status, reason)
        self._replies.refuse(arrival, status, reason)

    def _hold(self, place: dict[int, Handoff], arrival: Handoff, events: int) -> None:
        try:
            self._epoll.register(arrival.connection, events)
        except OSError:  # a worker passed on something that is no socket
            arrival.close()
            return
        place[arrival.connection] = arrival
        self._spooled += arrival.parcel.body_size

    def _let_go(self, place: dict[int, Handoff], descriptor: int) -> Handoff:
        self._epoll.unregister(descriptor)
        arrival = place.pop(descriptor)
        self._spooled -= arrival.parcel.body_size
        return arrival

    def _on_client_events(self) -> None:
        self._note_taken(self.feed.taken())
        for descriptor, _ in self._epoll.poll(0, _BATCH):
            if descriptor in self._parked:
                self._look_at(self._let_go(self._parked, descriptor))
            elif descriptor in self._behind_feed:
                self._let_go(self._behind_feed, descriptor).close()  # the client has left
        self._publish()

    def _tick(self) -> None:
        now = monotonic()
        self._note_taken(self.feed.taken())
        self._seen_at = now
        self._expire(now)
        if self.feed and now - self._moved_at >= TICK and self._free_places():
            self.feed.wake_all()  # the first wake-up may have gone to a worker that then got busy
        if now - max(self._moved_at, self._reviewed_at) > _REVIEW_INTERVAL:
            self._review_feed(now)
        while self._behind_feed and len(self.feed) < self.feed.capacity:
            arrival = self._let_go(self._behind_feed, next(iter(self._behind_feed)))
            if not self.feed.put(arrival):
                self._hold_in_front(arrival)
                break
        self._ledger.note_depth(self.depth)
        self._publish()

    def _hold_in_front(self, arrival: Handoff) -> None:
        self._hold(self._behind_feed, arrival, arrival.parcel.departure_events)
        if arrival.connection in self._behind_feed:
            self._behind_feed.move_to_end(arrival.connection, last=False)

    def _expire(self, now: float) -> None:
        cutoff = inf if self.closed_reason else now - (self.settings.queue_timeout or inf)
        while (since := self.feed.oldest_since) is not None and since < cutoff:
            if (arrival := self._take_back()) is None:
                break
            if arrival.parcel.since >= cutoff:
                self._hold_in_front(arrival)  # a worker took the one that was meant
                break
            self._time_out(arrival, now)
        while self._behind_feed and next(iter(self._behind_feed.values())).parcel.since < cutoff:
            self._time_out(self._let_go(self._behind_feed, next(iter(self._behind_feed))), now)

    def _time_out(self, arrival: Handoff, now: float) -> None:
        self._ledger.note_wait(now - arrival.parcel.since)
        if self.closed_reason:
            self._refuse(arrival, 503, self.closed_reason)
        else:
            self._refuse(arrival, 504, "no worker became free within queue.timeout")

    def _review_feed(self, now: float) -> None:
        """Send the feed round once, less those whose clients have left."""
        self._reviewed_at = now
        sent_round = 0
        # Workers may take some meanwhile, and one turn too many would put the oldest last.
        while len(self.feed) > sent_round and (arrival := self._take_back()) is not None:
            has_waited = now - arrival.parcel.since > PATIENCE
            if has_waited and await_events(arrival.connection, arrival.parcel.departure_events):
                arrival.close()
            elif self.feed.put(arrival):
                sent_round += 1
            else:
                self._hold_in_front(arrival)

    def _take_back(self) -> Handoff | None:
        arrival, taken = self.feed.take_back()
        self._note_taken(taken)
        return arrival

    def _note_taken(self, taken: Iterable[float]) -> None:
        for since in taken:
            self._moved_at = monotonic()
            # One that no tick saw in the queue went straight to a free worker.
            if since < self._seen_at:
                self._ledger.note_wait(self._moved_at - since)

    def _free_places(self) -> int:
        """How many requests the workers would start at once, if they were to run now."""
        column = self._scoreboard.column
        return sum(
            _free_of(self.concurrency, running)
            for is_available, running in zip(column(AVAILABLE), column(INFLIGHT), strict=False)
            if is_available
        )

    def _publish(self) -> None:
        self._cells[QUEUED] = self.depth
        self._cells[HELD] = self.held
        self._cells[SPOOLED] = self._spooled
        if self.depth:
            self._ticker.bring_forward(monotonic() + TICK)
        self._on_change()

    def _sweep_parked(self) -> None:
        now = monotonic()
        for descriptor, arrival in list(self._parked.items()):
            if not arrival.parcel.deadline > now and not await_events(descriptor, select.POLLIN):
                self._let_go(self._parked, descriptor)
                if arrival.file is not None or self._replies.has_begun(arrival.parcel):
                    self._replies.refuse(arrival, 408, "the request took too long to arrive")
                else:
                    arrival.close()
        soonest = min((arrival.parcel.deadline for arrival in self._parked.values()), default=inf)
        self._sweeper.set(max(now + 0.1, soonest))
        self._publish()

    def give_last_call(self) -> None:
        """At a stop, idle connections get a moment to send one more request."""
        self._park_until = monotonic() + _LAST_CALL
        for arrival in self._parked.values():
            if not arrival.parcel.decoder:
                arrival.parcel.deadline = min(self._park_until, arrival.parcel.deadline)
        self._sweeper.bring_forward(self._park_until)

    def close(self) -> None:
        self.closed_reason = "the server has stopped"
        self.refresh()
        self._expire(monotonic())
        for descriptor in list(self._parked):
            self._let_go(self._parked, descriptor).close()
        self._ticker.cancel()
        self._sweeper.cancel()
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._epoll)
        loop.remove_reader(self._returns)
        for owned in (self._epoll, self._returns, self.returns_inlet, self.feed):
            owned.close()


def _free_of(concurrency: int, running: float) -> int:
    if not concurrency:
        return _BATCH
    return concurrency - int(running) if 0 <= running < concurrency else 1
