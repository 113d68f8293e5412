"""In-process embedding models: each loads on first use, runs off the event loop and unloads when idle."""

import asyncio
import importlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from rotator.dialects.vectors import write_reply
from rotator.errors import ProviderError
from rotator.model.key import Key
from rotator.model.request import Reply, Request
from rotator.routing.provider import Target
from rotator.tasks import Supervisor

if TYPE_CHECKING:
    from rotator.transports.onnx_encoder import Encoder

LOAD_WAIT = 120.0  # A caller waits this long for a model; the download itself goes on.
RETRY_AFTER = 5.0  # A failed load is remembered this long, so that traffic cannot hammer the hub.
T = TypeVar("T")


@dataclass
class _Slot:
    """One model, from the start of its loading until it is unloaded."""

    encoder: "Encoder | None" = None
    problem: str = "is still loading. Try again shortly."
    used: float = 0
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    # Two runs overlap each other's single-threaded steps; more would only fight for the cores.
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


class LocalModels:
    """The transport whose upstream is this process."""

    def __init__(self, idle_seconds: float = 600) -> None:
        self._idle_seconds = idle_seconds
        self._slots: dict[str, _Slot] = {}
        self._keepers = Supervisor()

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        body = request.body
        vectors, tokens = await self.embed(
            target.model,
            body["input"],
            prompt_name=body.get("prompt_name"),
            task=body.get("input_type"),
            dimensions=body.get("dimensions"),
            truncate=_may_truncate(body),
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
        truncate: bool = True,
    ) -> tuple[list[bytes], list[int]]:
        """Little-endian float32 vectors, and each text's true token count."""
        if model not in self._slots:
            self._slots[model] = _Slot()
            self._keepers.run_once(f"keep {model}", self._keep(model, self._slots[model]))
        slot = self._slots[model]
        with suppress(TimeoutError):
            async with asyncio.timeout(LOAD_WAIT):
                await slot.settled.wait()
        if (encoder := slot.encoder) is None:
            raise ProviderError(f"Local model {model} {slot.problem}", status=503, retry_after=RETRY_AFTER)
        prompt = encoder.check(prompt_name, task, dimensions)
        async with slot.turns:
            tokens, skip = await asyncio.to_thread(encoder.tokenize, texts, prompt, truncate)
        vectors: dict[int, bytes] = {}
        # One turn a group, so that a query slips in between a bulk job's groups and a cancellation stops it.
        for group in encoder.groups(tokens):
            async with slot.turns:
                slot.used = time.monotonic()
                rows = await asyncio.to_thread(encoder.run, [tokens[i] for i in group], skip, dimensions)
            vectors.update(zip(group, (row.tobytes() for row in rows), strict=True))
        return [vectors[i] for i in range(len(texts))], [len(ids) for ids in tokens]

    async def aclose(self) -> None:
        await self._keepers.aclose()
        for slot in self._slots.values():
            slot.problem = "is shutting down."
            slot.settled.set()
        self._slots.clear()

    async def _keep(self, model: str, slot: _Slot) -> None:
        """Load a model and hold it until it is idle. A caller still using it has its own reference."""
        try:
            onnx = await asyncio.to_thread(importlib.import_module, "rotator.transports.onnx_encoder")
            files = importlib.import_module("rotator.transports.model_files")  # which came with it
            folders = await _abandonable(lambda: files.fetch(model))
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


def _may_truncate(body: dict[str, Any]) -> bool:
    """Providers spell a refusal `truncate: false`, `truncate: "NONE"` or `truncation: false`."""
    said = body.get("truncate", body.get("truncation", True))
    return str(said).lower() not in ("false", "none")


async def _abandonable(work: Callable[[], T]) -> T:
    """Like `to_thread`, but the process can exit without waiting for the work."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
