"""What every store of responses does."""

from abc import ABC, abstractmethod
from typing import NamedTuple

KEPT_SECONDS = 30 * 86400  # after a response's last use


class EncryptedResponse(NamedTuple):
    """One response, as a store sees it."""

    name: bytes
    owner: str  # stands for its client
    content: bytes


class ResponseStore(ABC):
    """Every method ends within a bounded time, and a failure is a StoreError.

    When the store is full, room is made by the client that holds the most, which loses what it has used least lately.
    """

    default_mb: float

    @abstractmethod
    async def put(self, encrypted: EncryptedResponse, capacity: float, now: float) -> None:
        """Keeps a response, within `capacity` bytes for all."""

    @abstractmethod
    async def get(self, owner: str, names: list[bytes], now: float) -> dict[bytes, bytes]:
        """Returns those of the responses that are kept."""

    @abstractmethod
    async def renew(self, owner: str, names: list[bytes], now: float) -> None:
        """Notes that the responses have been used."""

    @abstractmethod
    async def delete(self, owner: str, name: bytes) -> None: ...

    @abstractmethod
    async def aclose(self) -> None:
        """Never fails."""
