"""Saves and finds stored responses.

Each is encrypted under its id and its client's identity, so both are needed to read it.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

import orjson

from rotator.clock import Clock
from rotator.config.settings import Settings
from rotator.conversations.turn import StoredTurn
from rotator.encryption import Cipher
from rotator.errors import BadRequestError, RotatorError
from rotator.model.key import fingerprint
from rotator.store.base import StoreError
from rotator.store.responses.base import EncryptedResponse, ResponseStore
from rotator.store.responses.sqlite import SqliteResponses

log = logging.getLogger("rotator")

MAX_TURNS = 10_000  # in one conversation


class StoredResponses:
    """Saves, finds and deletes turns. The store opens on first use; while it is unreachable, a lookup raises a 503."""

    def __init__(self, settings: Callable[[], Settings], clock: Clock) -> None:
        self._settings, self._initial_settings, self._clock = settings, settings(), clock
        self._opened: ResponseStore | None = None
        self._has_warned = False

    @property
    def capacity(self) -> float:
        """Returns the limit, in bytes, on all stored responses together."""
        megabytes = self._settings().responses_mb
        return (self._store.default_mb if megabytes is None else megabytes) * 2**20

    async def save(self, client: str, turn: StoredTurn) -> bool:
        """Stores a turn, and returns whether that succeeded.

        A turn that is too large, or a store that fails, raises nothing: the caller must still get its answer.
        """
        cipher = _cipher(client, turn.id)
        content = await asyncio.to_thread(lambda: cipher.encrypt(orjson.dumps(turn._asdict())))
        if len(content) > self.capacity / 2:
            return False
        try:
            await self._store.put(
                EncryptedResponse(cipher.name, fingerprint(client), content), self.capacity, self._clock.now()
            )
        except StoreError as error:
            if not self._has_warned:
                log.warning("Responses cannot be stored (%s), so they cannot be continued by their ids.", error)
            self._has_warned = True
            return False
        self._has_warned = False
        return True

    async def find(self, client: str, response_ids: list[str]) -> dict[str, StoredTurn]:
        """Returns the turns by response id, leaving out any that are not stored for this client."""
        return {name: turn for name, (turn, _) in (await self._find(client, response_ids)).items()}

    async def chain(self, client: str, last_id: str) -> list[StoredTurn] | None:
        """Returns the turns up to and including `last_id`, oldest first, or None if any of them is missing."""
        turns: list[StoredTurn] = []
        wanted, room = [last_id], self._settings().max_body_mb * 2**20
        while wanted:
            found = await self._find(client, wanted)
            if len(found) < len(wanted):
                return None
            turns += [found[name][0] for name in wanted]
            wanted, room = turns[-1].earlier, room - sum(size for _, size in found.values())
            if room < 0 or len(turns) > MAX_TURNS:
                message = f"The conversation is longer than ROTATOR_MAX_BODY_MB, or than {MAX_TURNS:,} turns."
                raise BadRequestError(message, code="context_length_exceeded", param="previous_response_id")
        return turns[::-1]

    async def renew(self, client: str, turns: list[StoredTurn]) -> None:
        """Marks the turns as just used, so that a conversation's first turns do not expire before its last."""
        with contextlib.suppress(StoreError):
            names = [_cipher(client, turn.id).name for turn in turns]
            await self._store.renew(fingerprint(client), names, self._clock.now())

    async def delete(self, client: str, response_id: str) -> None:
        with _as_unavailable():
            await self._store.delete(fingerprint(client), _cipher(client, response_id).name)

    async def aclose(self) -> None:
        if self._opened:
            await self._opened.aclose()

    @property
    def _store(self) -> ResponseStore:
        self._opened = self._opened or _store_for(self._initial_settings)
        return self._opened

    async def _find(self, client: str, response_ids: list[str]) -> dict[str, tuple[StoredTurn, int]]:
        """Returns each turn that is found, with the size of its items in bytes, by response id."""
        ciphers = {name: _cipher(client, name) for name in response_ids}
        with _as_unavailable():
            stored = await self._store.get(
                fingerprint(client), [cipher.name for cipher in ciphers.values()], self._clock.now()
            )

        def decrypt() -> dict[str, tuple[StoredTurn, int]]:
            texts = {
                name: cipher.decrypt(stored[cipher.name]) for name, cipher in ciphers.items() if cipher.name in stored
            }
            turns = {name: StoredTurn(**orjson.loads(text)) for name, text in texts.items() if text}
            return {name: (turn, len(orjson.dumps([turn.input, turn.output]))) for name, turn in turns.items()}

        return await asyncio.to_thread(decrypt) if stored else {}


def _cipher(client: str, response_id: str) -> Cipher:
    return Cipher(b"response", client.encode(), response_id.encode(errors="replace"))


def _store_for(settings: Settings) -> ResponseStore:
    if not settings.redis_url:
        return SqliteResponses(settings.state_dir)
    from rotator.store.redis import new_client  # imported late: redis takes a tenth of start-up time
    from rotator.store.responses.redis import RedisResponses

    return RedisResponses(new_client(settings.redis_url.get_secret_value(), reconnects=1))


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    """Turns a StoreError into a 503 for the caller."""
    try:
        yield
    except StoreError:
        message = "The store is unreachable, so the response that this request refers to cannot be found."
        raise RotatorError(message, status=503, code="store_unavailable", retry_after=5) from None
