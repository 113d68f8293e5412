"""Encrypts text that has to be kept, under a secret that only a caller can supply.

The secret is a response's id, or a whole request. Both the key and the name under which the text is stored are derived
from it, so a store alone reveals nothing. The ciphertext is one format byte, a nonce, and then the compressed
text under AES-256-GCM. Encryption and decryption are blocking, so call them on a thread.
"""

import hashlib
import os
import zlib
from typing import Any

FORMAT = b"\x01"
_NONCE_BYTES = 12


class Cipher:
    """Encrypts and decrypts under the key derived from one secret. `name` is what to store the ciphertext under."""

    def __init__(self, purpose: bytes, *secret: bytes) -> None:
        digest = hashlib.blake2b(person=purpose)
        for part in secret:
            digest.update(len(part).to_bytes(8))
            digest.update(part)
        self.name, self._key = digest.digest()[:20], digest.digest()[32:]

    def encrypt(self, text: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return FORMAT + nonce + bytes(self._aes().encrypt(nonce, zlib.compress(text, 1), FORMAT))

    def decrypt(self, encrypted: bytes) -> bytes | None:
        """Returns the text, or None if the ciphertext is damaged or was written by a later release."""
        from cryptography.exceptions import InvalidTag

        if not encrypted.startswith(FORMAT):
            return None
        start = len(FORMAT) + _NONCE_BYTES
        try:
            return zlib.decompress(self._aes().decrypt(encrypted[len(FORMAT) : start], encrypted[start:], FORMAT))
        except (InvalidTag, ValueError):
            return None

    def _aes(self) -> Any:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # imported late: few processes need it

        return AESGCM(self._key)
