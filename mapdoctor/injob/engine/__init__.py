"""Runs the workers of a pooled map, filter or builder in place of stock's pool, and gives the result that it would.

    mapping, building      drive one operation, and yield what the pool would
    unpooled               the same for a map with no pool, which stays in the main process if it can
       |    plan/          decides. Pure: replies in, commands out
       |    execute/       carries the commands out: by fork, from the fork server, on a cluster, or in the main process
       |    worker/        runs one task: the function on some rows
       |    store/         keeps the finished rows, joins them, and serves as the checkpoint
    stock                  all that the engine knows of the private names of `datasets`

docs/architecture.md follows one piece from start to end.
"""
