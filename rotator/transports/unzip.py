"""Decompresses a reply that has the gzip or deflate encoding, a bounded piece at a time."""

import zlib

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # zlib tells them apart by the header
_GZIP_MAGIC = b"\x1f\x8b"


class Unzipper:
    """Decompresses one body. A gzip body may have several members, and any other bytes after a member are dropped."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._compressed = b""

    @property
    def is_whole(self) -> bool:
        """Whether the last member that was begun has been read to its end."""
        return self._member.eof

    def feed(self, compressed: bytes) -> None:
        self._compressed += compressed

    def read(self, limit: int) -> bytes:
        """Returns up to `limit` bytes, or none if it must be fed first. Raises zlib.error if the body is damaged."""
        while True:
            if self._member.eof:
                if not self._compressed.startswith(_GZIP_MAGIC):
                    self._compressed = self._compressed[: len(_GZIP_MAGIC)]  # enough to tell what follows
                    return b""
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            piece = self._member.decompress(self._compressed, limit)
            self._compressed = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if piece or not self._member.eof:
                return piece
