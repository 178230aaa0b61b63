"""Runs the workers of a pooled map, filter or builder in place of the pool, with the result that the pool would give.

`hooks` is the way in. In the parent, `mapping` and `building` drive a `crew` of workers by the pure `schedule`.
In a worker, `piece` runs a range of rows into a `journal`, and `join` makes a shard's file of the pieces.
`forkserver` starts clean workers where fork is at fault. `stock` holds all that is known of `datasets`' private names.
"""

from mapdoctor.injob.engine.hooks import install

__all__ = ["install"]
