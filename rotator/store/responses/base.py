"""Defines the interface of every store of responses."""

from abc import ABC, abstractmethod
from typing import NamedTuple

KEPT_SECONDS = 30 * 86400  # after a response's last use


class EncryptedResponse(NamedTuple):
    """One response, as a store sees it."""

    name: bytes
    owner: str  # identifies the client that it belongs to
    content: bytes


class ResponseStore(ABC):
    """Holds encrypted responses by name.

    Every method ends within a bounded time, and reports a failure by raising StoreError. A full store evicts the least
    recently used responses of the client that holds the most bytes.
    """

    default_mb: float

    @abstractmethod
    async def put(self, encrypted: EncryptedResponse, capacity: float, now: float) -> None:
        """Stores a response, and then evicts until all responses together fit in `capacity` bytes."""

    @abstractmethod
    async def get(self, owner: str, names: list[bytes], now: float) -> dict[bytes, bytes]:
        """Returns the content of each named response that is still stored."""

    @abstractmethod
    async def renew(self, owner: str, names: list[bytes], now: float) -> None:
        """Marks the responses as just used, which postpones their expiry and eviction."""

    @abstractmethod
    async def delete(self, owner: str, name: bytes) -> None: ...

    @abstractmethod
    async def aclose(self) -> None:
        """Closes the store. It never raises."""
