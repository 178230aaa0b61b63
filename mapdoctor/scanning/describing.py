"""A scan in words, as lines of plain text with a style each, or as the fields of --json."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from mapdoctor.diagnoses.analysis import units
from mapdoctor.wire.escaping import printable

if TYPE_CHECKING:
    from mapdoctor.scanning.result import Scan

_BAR = 24
_MOST_SHARDS = 16
_WORTHWHILE_SPEEDUP = 1.25
_OVERSIZED_RATIO = 100


class Line(NamedTuple):
    text: str
    style: str = ""


def lines(scan: "Scan", split: str = "") -> list[Line]:
    raw = [*_lines(scan, f"{split}: " if split else ""), *(Line(f"note: {note}") for note in scan._details.notes)]
    return [Line(printable(line.text).rstrip(), line.style) for line in raw]


def fields(scan: "Scan", title: str) -> dict[str, Any]:
    config, _, split = title.rpartition("/")
    return {
        "config": config or None,
        "split": split or None,
        "num_rows": scan.num_rows,
        "total_bytes": scan.total_bytes,
        "median_bytes": scan.median_bytes,
        "largest": [{**asdict(row), "remarks": scan._details.remarks.get(row.index, [])} for row in scan.largest],
        "shards": [asdict(shard) for shard in scan.shards],
        "speedup": scan.speedup,
        "oversized": bool(scan.num_rows) and _is_oversized(scan),
        "skewed": scan.speedup >= _WORTHWHILE_SPEEDUP,
        "notes": list(scan._details.notes),
    }


def _lines(scan: "Scan", title: str) -> Iterator[Line]:
    if not scan.num_rows:
        yield Line(f"{title}no rows", "bold")
        return
    yield Line(f"{title}{units.count(scan.num_rows, 'row')}, {units.size(scan.total_bytes)}", "bold")
    yield Line(
        f"  median {units.size(scan.median_bytes)}, 99th percentile {units.size(scan._details.percentile_99)}, "
        f"largest {units.size(scan.largest[0].bytes)}"
    )
    for section in (_distribution, _largest, _shards, _verdict):
        yield Line("")
        yield from section(scan)


def _bar(part: float, whole: float) -> str:
    return "#" * round(_BAR * part / whole) if whole else ""


def _distribution(scan: "Scan") -> Iterator[Line]:
    yield Line(f"{'row size':<20}{'rows':>13}  share of the bytes", "bold")
    for low, high, rows, weight in scan._details.histogram:
        span = f"{units.size(low)} to {units.size(high)}".replace(".0 ", " ")
        share = units.share(weight, scan.total_bytes)
        yield Line(f"  {span:<18}{rows:>13,}  {share:>4} {_bar(weight, scan.total_bytes)}")


def _largest(scan: "Scan") -> Iterator[Line]:
    yield Line("largest rows", "bold")
    width = max(len(str(row.index)) for row in scan.largest)
    for row in scan.largest:
        ratio = f"{units.times(row.bytes / scan.median_bytes)} the median, " if scan.median_bytes else ""
        yield Line(f'  row {row.index:<{width}}  {units.size(row.bytes):>6}  {ratio}most in column "{row.column}"')
        for remark in scan._details.remarks.get(row.index, []):
            yield Line(f"    {remark}", "dim")


def _shards(scan: "Scan") -> Iterator[Line]:
    heaviest_first = sorted(enumerate(scan.shards), key=lambda pair: -pair[1].bytes)
    shown, rest = heaviest_first[:_MOST_SHARDS], heaviest_first[_MOST_SHARDS:]
    yield Line(f"shards with num_proc={len(scan.shards)}", "bold")
    spans = {number: f"rows {shard.start} to {shard.stop - 1}" for number, shard in shown}
    width = max(map(len, spans.values()))
    for number, shard in sorted(shown, key=lambda pair: pair[0]):
        bar = _bar(shard.bytes, shown[0][1].bytes)
        yield Line(
            f"  {number:>{len(str(len(scan.shards) - 1))}}  {spans[number]:<{width}}  "
            f"{units.size(shard.bytes):>6} {bar}"
        )
    if rest:
        lightest, heaviest = units.size(rest[-1][1].bytes), units.size(rest[0][1].bytes)
        each = lightest if lightest == heaviest else f"{lightest} to {heaviest}"
        yield Line(f"  and {units.count(len(rest), 'more shard')} of {each}")


def _outweighs_a_shard(scan: "Scan") -> bool:
    return scan.largest[0].bytes > _WORTHWHILE_SPEEDUP * scan.total_bytes / len(scan.shards)


def _is_oversized(scan: "Scan") -> bool:
    # Where most rows are empty, an ordinary one would be infinitely larger than the median.
    usual = max(scan.median_bytes, scan.total_bytes / scan.num_rows / 10, 10)
    return scan.largest[0].bytes >= _OVERSIZED_RATIO * usual or _outweighs_a_shard(scan)


def _verdict(scan: "Scan") -> Iterator[Line]:
    top = scan.largest[0]
    number, heaviest = max(enumerate(scan.shards), key=lambda pair: pair[1].bytes)
    if _is_oversized(scan):
        share = top.bytes / scan.total_bytes
        weight = f"{share:.0%} of all the bytes" if share >= 0.01 else units.size(top.bytes)
        yield Line(f"oversized: row {top.index} alone holds {weight}, and workers cannot share a row", "bold yellow")
        yield Line(f'fix: if it proves slow, cut, split or filter out the largest values of "{top.column}"')
    if scan.speedup >= _WORTHWHILE_SPEEDUP:
        held = units.share(heaviest.bytes, scan.total_bytes)
        yield Line(f"skewed: shard {number} of {len(scan.shards)} holds {held} of the bytes", "bold yellow")
        yield Line(f"fix: --rebalance would be up to {units.times(scan.speedup)} as fast, if time goes by bytes")
    elif len(scan.shards) == 1:
        yield Line("one worker: there are no shards to even out")
    elif _outweighs_a_shard(scan):
        yield Line("rebalancing would gain little, because the map ends no sooner than that row")
    else:
        yield Line(f"even: rebalancing would save at most {1 - 1 / scan.speedup:.0%}, if time goes by bytes", "green")
