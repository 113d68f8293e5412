"""Defines the interface through which a streamed answer is read."""

from abc import ABC, abstractmethod

from rotator.errors import RotatorError


class Stream(ABC):
    """A streamed answer. It is read as bytes that hold whole server-sent events in the caller's dialect."""

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether the whole answer has been read. It is known once the stream is closed."""

    @abstractmethod
    async def read(self) -> bytes:
        """Returns the next events, or empty bytes at the end. Raises StreamError if the answer cannot be finished."""

    @abstractmethod
    def close(self) -> None:
        """Drops any upstream request and frees its key, after reading any usage still due. It is idempotent."""

    @abstractmethod
    def error_event(self, error: RotatorError) -> bytes:
        """Returns the events that report the error to the caller and end the stream."""
