"""The right answer to each request. It follows from the request, so a crossed answer is a wrong one."""

import hashlib

import numpy as np

CLIENT_KEY = "sk-bench-client-5f0c2a9e71d34b68"
# Real names, so that LiteLLM finds them in its price list as it would in production.
CHAT_MODEL, EMBED_MODEL = "gpt-4o-mini", "text-embedding-3-small"
FIXED = "This is the answer that the instant upstream always gives."
WORD = " token"  # every chunk of a burst
WIDTH = 1536
BAD = "unembeddable"  # the upstream rejects a call if any of its texts starts with this
OWN = 3  # leading values that depend on the text; three floats end on a base64 boundary
COMMON = np.random.default_rng(0).normal(0, WIDTH**-0.5, WIDTH).astype("<f4")


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def words(prompt: str, count: int) -> list[str]:
    mark = digest(prompt).hex()[:12]
    return [f"{mark}-{index} " for index in range(count)]


def may_be_cut(prompt: str) -> bool:
    """One stream in 32, known to both sides so that no other break is excused."""
    return digest(prompt)[-1] < 8


def vector(model: str, text: str, width: int = WIDTH) -> np.ndarray:
    values = COMMON[:width].copy()
    values[:OWN] = np.frombuffer(digest(model + text), "<i2", OWN) / 2**20
    return values
