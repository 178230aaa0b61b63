"""Show size skew and oversized rows, before any map."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="a save_to_disk folder, or Arrow, Parquet or JSON Lines files"
    )
    parser.add_argument(
        "--num-proc", type=int, metavar="N", help="workers of the map to come (default: the cores available)"
    )
    parser.add_argument("--show-data", action="store_true", help="show a preview of the largest rows")


def main(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.text import Text

    from mapdoctor.scanning import describing, reading

    scans = reading.scan_paths(args.data, args.num_proc, args.show_data)
    console = Console(soft_wrap=True)
    for number, (split, scan) in enumerate(scans.items()):
        if number:
            console.print()
        for line in describing.lines(scan, split):
            console.print(Text(line.text, line.style))
    return 0
