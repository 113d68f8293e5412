"""Reading a proxy's count, and killing one that runs in the test's own process."""

import asyncio
from collections import Counter

from rotator.store.base import StoreError
from tests.provider import completion, reply


def billing(prompt=0, output=0, message=None, **fields):
    usage = {"prompt_tokens": prompt or 1, "completion_tokens": output} | fields.pop("usage", {})
    return reply(
        completion({"content": "x"} if message is None else message, fields.pop("finish", "stop"), usage) | fields
    )


async def statuses(calls):
    return Counter(answer.status for answer in await asyncio.gather(*calls))


async def quota(proxy, client="app"):
    [found] = (row["quota"][0] for row in (await proxy.get("/admin/clients")).json["clients"] if row["name"] == client)
    return found


async def spent(proxy, client="app"):
    """What the client's first limit has counted."""
    found = await quota(proxy, client)
    return round(found["limit"] - found["left"], 6)


async def last_request(proxy):
    return (await proxy.get("/admin/requests")).json["requests"][0]


def cut_off(proxy):
    """From now on the store hears nothing of the proxy, as after `kill -9`."""

    async def fail(*arguments):
        raise StoreError("killed")

    store = proxy.services.store._store
    store.open = store.commit = fail
