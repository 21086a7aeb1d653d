"""Whether a worker's calls are slow enough for a hand-off to pay.

A hand-off costs as much as several fast requests. On a busy machine any call can look slow, so
one slow call proves nothing, and a worker with fast calls may pass on only a small share.
"""

SLOW_CALL = 0.001

_WEIGHT = 4  # a worker is slow if more than one call in this many is
_PAUSES = 8  # that a busy machine may impose in quick succession
_SERVED_PER_HAND_OFF = 64


class Pace:
    def __init__(self, capacity: int) -> None:
        # One pause of the process slows every call that is running.
        self._tolerance = _WEIGHT * (2 * capacity + _PAUSES)
        self._even_at = 0.0  # the count of served requests at which the slow ones are made up for
        self._next_hand_off = 0.0

    def is_slow_after(self, seconds: float, served: float) -> bool:
        """Only slow calls must be reported, and all calls for as long as this is true."""
        debt = max(self._even_at - served, 0)
        if seconds > SLOW_CALL:
            debt = min(debt + _WEIGHT, self._tolerance + 2 * _WEIGHT)
            self._even_at = served + debt
        return debt > self._tolerance

    def allows_hand_off(self, served: float) -> bool:
        if served < self._next_hand_off:
            return False
        self._next_hand_off = served + _SERVED_PER_HAND_OFF
        return True
