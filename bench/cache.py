"""The lasting embedding cache alone, in this process, as the proxy uses it."""

import asyncio
import hashlib
import random
import time

from bench.results import Figure
from bench.rig import Rig
from rotator.cache.disk import DiskCache
from rotator.cache.entry import SPACE_BYTES, Cached
from rotator.cache.file import FILE_NAME

SIZES = (100_000, 1_000_000)
WIDTH = 384  # a million of these take 2 GB
TIMED = 20_000  # texts behind each rate
REQUEST = 2000  # texts
CALLERS = 200
FILLER = random.Random(0).randbytes(4 * WIDTH - 4)


def digest_of(number: int) -> bytes:
    return bytes(SPACE_BYTES) + hashlib.sha256(b"%d" % number).digest()[:20]


def vector_of(number: int) -> bytes:
    return number.to_bytes(4) + FILLER


async def write(cache: DiskCache, numbers: range) -> None:
    for start in range(0, len(numbers), REQUEST):
        for number in numbers[start : start + REQUEST]:
            cache.put(digest_of(number), Cached(vector_of(number), 1))
        await cache.flush()


async def read(cache: DiskCache, numbers: list[int], each: int, callers: int) -> int:
    """How many came back right."""
    requests = iter([numbers[start : start + each] for start in range(0, len(numbers), each)])

    async def caller() -> int:
        right = 0
        for request in requests:
            digests = {digest_of(number): number for number in request}
            found = await cache.get(list(digests))
            right += sum(cached.vector == vector_of(digests[digest]) for digest, cached in found.items())
        return right

    return sum(await asyncio.gather(*(caller() for _ in range(callers))))


async def disk(rig: Rig, sizes=SIZES):
    """Texts a second into and out of the disk cache, 384 wide, with the file in the system's page cache"""
    cache, filled, pick = DiskCache(rig.folder, 2**32), 0, random.Random(0).sample
    try:
        for size in sizes:
            await write(cache, range(filled, size - TIMED))
            began, filled = time.monotonic(), size
            await write(cache, range(size - TIMED, size))
            yield Figure(f"{size:,} entries: written", TIMED / (time.monotonic() - began), "texts/s")
            right = 0
            for name, numbers, each, callers in (
                (f"hits, {REQUEST:,} a request", range(size), REQUEST, 1),
                (f"hits, singly from {CALLERS} callers", range(size), 1, CALLERS),
                (f"misses, {REQUEST:,} a request", range(size, 2 * size), REQUEST, 1),
            ):
                chosen, began = pick(numbers, TIMED), time.monotonic()
                right += await read(cache, chosen, each, callers)
                await cache.flush()  # noting their use is part of the cost
                yield Figure(f"{size:,} entries: {name}", TIMED / (time.monotonic() - began), "texts/s")
            yield Figure(f"{size:,} entries: right vectors", right, least=2 * TIMED, most=2 * TIMED)
            yield Figure(f"{size:,} entries: file", (rig.folder / FILE_NAME).stat().st_size / 2**20, "MB")
    finally:
        await cache.aclose()
