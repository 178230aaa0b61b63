"""Shares out the time of many calls among a few of them, as a sampling profiler does."""

_SHORTEST_STEP_SECONDS = 0.0005
_LONGEST_STEP_SECONDS = 0.05
_STEP_SHARE = 1 / 32  # of the time so far


class TimeSampler:
    """A call is charged one step for each tick that falls into it. Ticks grow rarer, so a long task pays for few."""

    def __init__(self) -> None:
        self._step = _SHORTEST_STEP_SECONDS
        self._charged = self._uncharged = 0.0

    def add(self, seconds: float) -> float:
        """Returns the seconds to charge to this call, which for most quick calls is 0."""
        self._uncharged += seconds
        if self._uncharged < self._step:
            return 0.0
        ticks, self._uncharged = divmod(self._uncharged, self._step)
        charge = ticks * self._step
        self._charged += charge
        self._step = min(_LONGEST_STEP_SECONDS, max(_SHORTEST_STEP_SECONDS, self._charged * _STEP_SHARE))
        return charge
