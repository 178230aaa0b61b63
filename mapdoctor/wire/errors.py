"""The errors that mapdoctor raises on purpose."""


class MapdoctorError(Exception):
    """A problem that the user can act on. The message names the cause, and `remedy` says what to do."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}\nfix: {self.remedy}" if self.remedy else self.message


class HangError(MapdoctorError):
    """Raised inside `watch(on_hang="abort")` when the job hangs, and where `start_method` forbids the cure."""


class ClusterError(MapdoctorError):
    """The Dask cluster cannot be used. Programs know it as a MapdoctorError."""


def no_dask() -> ClusterError:
    return ClusterError("a scheduler needs Dask, which this Python lacks", "pip install 'mapdoctor[dask]'")


class BadRowError(MapdoctorError, RuntimeError):
    """Under `rebalance`, a row timed out or kept killing its worker. `row` is its index in the mapped dataset.

    It is a RuntimeError because that is what stock `datasets` raises for a dead worker.
    """

    def __init__(self, message: str, remedy: str = "", row: int | None = None) -> None:
        super().__init__(message, remedy)
        self.row = row
