"""Item 13 raises in each way of giving work to a pool. All that it prints must be the same under plain `python`."""

import gc
import multiprocessing
import re
import sys
import traceback
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.pool import ThreadPool

import multiprocess

FORK, SPAWN, SERVER = map(multiprocessing.get_context, ("fork", "spawn", "forkserver"))
ITEMS = range(100, 115)


class Thing:
    def __call__(self, item):
        return item


def check(item, *_, **__):
    return 1 // (item - 113)


def show(call, pool):
    try:
        print(call(pool))
    except Exception as error:
        # Without lines, since a future raises from one line if it was done in time, and from another if not.
        frames = re.findall(r'File ".*/(.*)", line \d+, in (.*)', traceback.format_exc())
        print(type(error).__name__, frames if sys.version_info >= (3, 11) else "")
    # `with` would terminate a Pool, and Python can hang where that ends a worker which is sending a result.
    if isinstance(pool, ProcessPoolExecutor):
        pool.shutdown()
    else:
        pool.close(), pool.join()


def failing_items():
    yield 1
    raise KeyError


if __name__ == "__main__":
    show(lambda pool: pool.map(check, ITEMS, 4), FORK.Pool(2))
    show(lambda pool: pool.starmap(check, zip(ITEMS, ITEMS), 6), SPAWN.Pool(1))
    show(lambda pool: list(pool.imap(check, ITEMS)), SERVER.Pool(1))
    show(lambda pool: list(pool.imap_unordered(check, iter(ITEMS), 5)), multiprocess.Pool(2))
    show(lambda pool: [pool.apply_async(check, [n], {"name": 1}).get() for n in ITEMS], FORK.Pool(2))
    show(lambda pool: list(pool.map(check, ITEMS, chunksize=4)), ProcessPoolExecutor(2, FORK))
    show(lambda pool: len([pool.submit(check, n, self=1) for n in ITEMS]), ProcessPoolExecutor(1, SPAWN))

    show(lambda pool: pool.map(check, ITEMS), ThreadPool(2))
    show(lambda pool: pool.map(lambda n: n, ITEMS, 15), FORK.Pool(1))
    show(lambda pool: list(pool.imap(abs, failing_items())), FORK.Pool(1))
    show(lambda pool: pool.apply(abs, 5), FORK.Pool(1))
    show(lambda pool: repr(pool.submit(sys.exit, 3).exception()), ProcessPoolExecutor(1, FORK))

    gc.disable()
    objects = [FORK.Pool(1), ProcessPoolExecutor(1, FORK), Thing()]
    print(objects[0].map(objects[2], range(3)), list(objects[1].map(objects[2], range(3))))
    objects[0].close(), objects[0].join(), objects[1].shutdown()
    references = list(map(weakref.ref, objects))
    del objects
    print("alive", [each() is not None for each in references])
