"""Keeps the pool's state and the store in step."""

from rotator.config.settings import Settings
from rotator.pool.pool import Pool
from rotator.store.base import Store
from rotator.store.file import FileStore

Sync = Store


def make_sync(settings: Settings, pool: Pool) -> Sync:
    if settings.redis_url:
        from rotator.store.shared import RedisStore  # importing redis is a tenth of start-up

        return RedisStore(pool.state, pool.restart, settings.redis_url.get_secret_value(), settings.redis_timeout)
    return FileStore(pool.state, settings.state_dir)
