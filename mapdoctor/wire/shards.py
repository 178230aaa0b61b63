"""Where stock `datasets` cuts rows into shards, as `Dataset.shard(contiguous=True)` does."""


def shard_start(rows: int, shards: int, shard: int) -> int:
    share, extra = divmod(rows, shards)
    return share * shard + min(shard, extra)


def shard_borders(rows: int, shards: int) -> list[int]:
    """The first row of each shard, and then `rows`."""
    return [shard_start(rows, shards, shard) for shard in range(shards + 1)]
