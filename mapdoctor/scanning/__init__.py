"""Size skew and oversized rows, before any map."""

from mapdoctor.scanning.measuring import scan
from mapdoctor.scanning.result import Scan, Scans

__all__ = ["Scan", "Scans", "scan"]
