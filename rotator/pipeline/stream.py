"""What a streamed answer is to whoever reads it."""

from abc import ABC, abstractmethod

from rotator.errors import RotatorError


class Stream(ABC):
    """Whole server-sent events in the caller's dialect, as bytes."""

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether the whole answer has been read. It is known once the stream is closed."""

    @abstractmethod
    async def read(self) -> bytes:
        """Returns the next events, or none at the end. Raises StreamError if the answer cannot be finished."""

    @abstractmethod
    def close(self) -> None:
        """Drops any upstream request and frees its key, once any usage that is due has come. It may be repeated."""

    @abstractmethod
    def error_event(self, error: RotatorError) -> bytes:
        """Returns the end of a stream that has failed."""
