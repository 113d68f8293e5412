"""In-process embedding models: each loads on first use, runs off the event loop and unloads when idle."""

import asyncio
import importlib
import threading
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rotator.dialects.vectors import truncation_in, write_reply
from rotator.errors import ProviderError
from rotator.model.key import Key
from rotator.model.request import Reply, Request
from rotator.routing.provider import Target
from rotator.tasks import Supervisor
from rotator.transports.windows import MAX_TOKENS, TextWindows, pieces_of, too_long

if TYPE_CHECKING:
    from rotator.transports.onnx_encoder import Encoder

LOAD_WAIT = 120.0  # A caller waits this long for a model to load. The download continues after that.
RETRY_AFTER = 5.0  # A failed load is remembered this long, so that traffic cannot hammer the hub.
TEXTS_PER_TURN = 64  # how many texts `overlong` tokenizes in one step
T = TypeVar("T")


@dataclass
class _Slot:
    """One model, from the start of its loading until it is unloaded."""

    encoder: "Encoder | None" = None
    problem: str = "is still loading. Try again shortly."
    used: float = 0  # the monotonic time of its last use
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # set when loading has succeeded or failed
    # Two steps may run at once, which fills each one's single-threaded phases. More would only compete for the cores.
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))

    async def in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run one short step in a thread, once one of the model's turns is free.

        Work is divided into steps so that a short query can run between those of a long job, and so that a cancelled
        job stops.
        """
        async with self.turns:
            self.used = time.monotonic()
            return await asyncio.to_thread(work, *arguments)


class LocalModels:
    """The transport for embedding models that run in this process."""

    def __init__(self, idle_seconds: float = 600) -> None:
        self._idle_seconds = idle_seconds
        self._slots: dict[str, _Slot] = {}
        self._tasks = Supervisor()

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        body = request.body
        vectors, tokens = await self.embed(
            target.model,
            body["input"],
            prompt_name=body.get("prompt_name"),
            task=body.get("input_type"),
            dimensions=body.get("dimensions"),
            truncate=truncation_in(body),
        )
        return Reply({}, write_reply(vectors, tokens))

    async def embed(
        self,
        model: str,
        texts: list[str],
        *,
        prompt_name: str | None = None,
        task: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
    ) -> tuple[list[bytes], list[int]]:
        """Return each text's vector, packed as little-endian float32, and its exact token count.

        A text that is too long for the model is cut if `truncate` is True, and rejected if it is False. If it is None,
        the whole text is embedded, as the mean of its windows.
        """
        slot, encoder = await self._loaded(model)
        prompt = encoder.check(prompt_name, task, dimensions)
        tokens, skip, cut = await slot.in_turn(encoder.tokenize, texts, prompt)
        if cut and truncate is False:
            raise too_long(f"is longer than this model's {encoder.limit} tokens, and may not be truncated")
        # Every long text is tokenized before any text is embedded, so that no work is wasted if one is rejected.
        long = {index: await _windows(slot, encoder, prompt, texts[index]) for index in ([] if truncate else cut)}
        short = [index for index in range(len(texts)) if index not in long]
        vectors: dict[int, bytes] = {}
        for group in encoder.groups([tokens[index] for index in short]):
            indexes = [short[place] for place in group]
            rows = await slot.in_turn(encoder.run, [tokens[index] for index in indexes], skip, dimensions)
            vectors.update(zip(indexes, (row.tobytes() for row in rows), strict=True))
        counts = [len(ids) for ids in tokens]
        for index, windows in long.items():
            vectors[index] = await _mean_of(slot, encoder, windows, skip, dimensions)
            counts[index] = windows.tokens
        return [vectors[index] for index in range(len(texts))], counts

    async def overlong(self, model: str, texts: list[str], parameters: dict[str, Any]) -> list[int]:
        """Return the indexes of the texts that are longer than the model's token limit."""
        slot, encoder = await self._loaded(model)
        prompt = encoder.check(parameters.get("prompt_name"), parameters.get("input_type"), None)
        found = []
        for start in range(0, len(texts), TEXTS_PER_TURN):
            tokenized = await slot.in_turn(encoder.tokenize, texts[start : start + TEXTS_PER_TURN], prompt)
            found += [start + index for index in tokenized.cut]
        return found

    async def aclose(self) -> None:
        await self._tasks.aclose()
        for slot in self._slots.values():
            slot.problem = "is shutting down."
            slot.settled.set()
        self._slots.clear()

    async def _loaded(self, model: str) -> tuple[_Slot, "Encoder"]:
        if model not in self._slots:
            self._slots[model] = _Slot()
            self._tasks.run_once(f"keep {model}", self._load_until_idle(model, self._slots[model]))
        slot = self._slots[model]
        with suppress(TimeoutError):
            async with asyncio.timeout(LOAD_WAIT):
                await slot.settled.wait()
        if slot.encoder is None:
            raise ProviderError(f"Local model {model} {slot.problem}", status=503, retry_after=RETRY_AFTER)
        return slot, slot.encoder

    async def _load_until_idle(self, model: str, slot: _Slot) -> None:
        """Load a model, and unload it once it is idle. A caller that is still using it has its own reference."""
        try:
            onnx = await asyncio.to_thread(importlib.import_module, "rotator.transports.onnx_encoder")
            files = importlib.import_module("rotator.transports.model_files")  # already imported by the line above
            folders = await _in_daemon_thread(lambda: files.fetch(model))
            slot.encoder = await asyncio.to_thread(onnx.Encoder, *folders)
        except ImportError as error:
            slot.problem = f"needs an extra: pip install 'rotator-proxy[local]' ({error})."
        except Exception as error:  # The hub client, the tokenizer and the runtime share no narrower base.
            slot.problem = f"cannot be loaded: {' '.join(str(error).split())}"
        slot.used = time.monotonic()
        slot.settled.set()
        linger = self._idle_seconds if slot.encoder else RETRY_AFTER
        while (left := slot.used + linger - time.monotonic()) > 0:
            await asyncio.sleep(left)
        del self._slots[model]


async def _windows(slot: _Slot, encoder: "Encoder", prompt: str, text: str) -> TextWindows:
    """Tokenize a long text a piece at a time, since the tokenizer needs hundreds of bytes for each token."""
    ids = array("i")
    for piece in pieces_of(prompt + text):
        ids.extend(await slot.in_turn(encoder.tokenize_piece, piece))
        if len(ids) > MAX_TOKENS:
            raise too_long(f"is longer than {MAX_TOKENS} tokens. Split it, or send truncate: true to embed its start")
    return TextWindows(ids, await slot.in_turn(encoder.frame, prompt))


async def _mean_of(slot: _Slot, encoder: "Encoder", windows: TextWindows, skip: int, dimensions: int | None) -> bytes:
    """Embed a long text a window at a time, keeping only the running sum."""
    mean = np.zeros(1)
    for ids, share in windows:
        mean = mean + share * await slot.in_turn(encoder.run_window, ids, skip)
    return encoder.finish(mean, dimensions)


async def _in_daemon_thread(work: Callable[[], T]) -> T:
    """Run the work in a daemon thread. Unlike with `to_thread`, the process can exit without waiting for it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
