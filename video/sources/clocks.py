"""Seconds since a source's first frame, from times that may be missing, jump or start again."""

_LONGEST_JUMP = 10.0  # seconds by which a live frame's time may outrun its arrival


class FileClock:
    """`period` is the usual time between frames."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._now = -period
        self._origin: float | None = None

    def read(self, seconds: float | None) -> float:
        following = self._now + self._period
        if seconds is None:
            self._now = following
            return following
        if self._origin is None or seconds - self._origin < self._now - 1:
            self._origin = seconds - following
        self._now = max(self._now, seconds - self._origin)
        return self._now


class LiveClock:
    """It follows the stream's times, since frames may arrive in bursts. Where those fail, as after
    an outage, it follows the frames' arrival."""

    def __init__(self) -> None:
        self._now = 0.0
        self._seconds: float | None = None
        self._arrived: float | None = None

    def read(self, seconds: float | None, arrived: float) -> float:
        step = 0.0 if self._arrived is None else arrived - self._arrived
        if seconds is not None and self._seconds is not None:
            stated = seconds - self._seconds
            step = stated if 0 < stated < step + _LONGEST_JUMP else step
        self._now, self._seconds, self._arrived = self._now + step, seconds, arrived
        return self._now

    def reconnect(self) -> None:
        self._seconds = None
