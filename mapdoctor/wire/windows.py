"""What stands in for mapdoctor on Windows, where the rest of it cannot even be imported."""

import sys

from mapdoctor.wire.errors import MapdoctorError

UNSUPPORTED = "Windows is not supported, so use WSL or a Linux container"


class Unwatched:
    """Takes the place of `watch()`, so that the same script still runs there."""

    def __init__(self, **options: object) -> None:
        pass

    def __enter__(self) -> "Unwatched":
        print(f"mapdoctor: {UNSUPPORTED}; the job goes on unwatched", file=sys.stderr)
        return self

    def __exit__(self, *error: object) -> None:
        pass

    @property
    def report(self) -> object:
        raise MapdoctorError(f"there is no report: {UNSUPPORTED}")
