"""`mapdoctor explain`."""

import argparse
import difflib

from mapdoctor.diagnoses import explanations as known_kinds
from mapdoctor.reports import explanations
from mapdoctor.wire.errors import MapdoctorError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="such as straggler (default: list them all)")


def main(args: argparse.Namespace) -> int:
    kind = (args.kind or "").lower().replace("_", "-")
    if kind and kind not in known_kinds():
        close = [known for known in known_kinds() if kind in known] or difflib.get_close_matches(kind, known_kinds())
        remedy = f"did you mean {' or '.join(close)}?" if close else "`mapdoctor explain` lists the kinds"
        raise MapdoctorError(f"there is no kind of finding called {args.kind!r}", remedy)
    print(explanations.long_form(kind) if kind else explanations.index())
    return 0
