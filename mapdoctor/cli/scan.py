"""Show size skew and oversized rows, before any map."""

import argparse
import json
from typing import Any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="files or a folder that load_dataset or load_from_disk reads"
    )
    parser.add_argument(
        "--num-proc", type=int, metavar="N", help="workers of the map to come (default: the cores available)"
    )
    parser.add_argument("--show-data", action="store_true", help="show a preview of the largest rows")
    parser.add_argument("--config", metavar="NAME", help="scan only this config of a folder (default: all)")
    parser.add_argument(
        "--format", type=_loader, metavar="NAME", help="the loader, such as csv or text (default: by the file names)"
    )
    parser.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an argument for the loader, such as 'sep=;' or field=data; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _loader(name: str) -> str:
    from datasets.packaged_modules import _MODULE_TO_EXTENSIONS

    # `datasets` would take any other name for a script or a dataset on the Hub.
    if name not in _MODULE_TO_EXTENSIONS:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(sorted(_MODULE_TO_EXTENSIONS))}")
    return name


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("write it as KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def main(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.text import Text

    from mapdoctor.scanning import describing, reading

    scans = reading.scan_paths(args.data, args.num_proc, args.show_data, args.config, args.format, dict(args.option))
    if args.json:
        print(json.dumps({"scans": [describing.fields(scan, title) for title, scan in scans.items()]}, indent=2))
        return 0
    console = Console(soft_wrap=True)
    for number, (split, scan) in enumerate(scans.items()):
        if number:
            console.print()
        for line in describing.lines(scan, split):
            console.print(Text(line.text, line.style))
    return 0
