import json

import pytest

from tests.routing.providers import LISTS, Pool


@pytest.fixture
def pool_of(serve, provider):
    """Starts a proxy on the named providers, with their usual lists, and on those whose lists are given."""

    async def start(*names, aliases=None, settings=None, **lists):
        pool = Pool(provider, {name: LISTS[name] for name in names} | lists)
        more = {"ROTATOR_ALIASES": json.dumps(aliases) if aliases else "", **(settings or {})}
        return await serve("", **pool.variables, **more), pool

    return start
