"""A scripted provider on a thread of its own, for tests of code that blocks."""

import asyncio
import contextlib
import threading

from tests.provider import Provider


@contextlib.contextmanager
def threaded_provider():
    loop = asyncio.new_event_loop()
    provider = loop.run_until_complete(Provider().start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield provider
    finally:
        asyncio.run_coroutine_threadsafe(provider.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
