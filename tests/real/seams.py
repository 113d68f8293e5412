"""Kills a real llama-server in mid-stream, with a second one behind it, and counts how often the seam is proved.

Usage, where only loopback exists: python -m tests.real.seams LLAMA_SERVER MODEL.gguf [TEMPERATURE]
"""

import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import openai

from tests.harness import Command, Endpoint, free_port, until

TOPICS = ["bread", "the moon", "volcanoes", "chess", "bees", "sleep", "rivers", "trains", "coffee", "winter"]
KILL_AFTER = (12, 30)  # chunks


class LlamaServer:
    def __init__(self, program, model, home):
        self.port, self._home = free_port(), home
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(self.port), "-c", "2048"]

    async def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = await asyncio.create_subprocess_exec(*self._command, env={"HOME": self._home}, **quiet)
        await until(self._is_ready, 60)

    async def _is_ready(self):
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", self.url + "/health") as reply:
                return reply.ok

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()


async def trial(proxy, victim, alias, topic, kill_after, temperature):
    """Returns how it ended. The text is printed, with a mark at the kill."""
    messages, pieces = [{"role": "user", "content": f"Write a paragraph about {topic}."}], []
    request = {"model": alias, "messages": messages, "max_tokens": 80, "temperature": temperature, "stream": True}
    with contextlib.suppress(openai.APIError):
        async for chunk in await proxy.openai.chat.completions.create(**request):
            pieces += [choice.delta.content for choice in chunk.choices if choice.delta.content]
            if len(pieces) == kill_after:
                await victim.kill()
                pieces.append("‖")
    await victim.kill()
    await asyncio.sleep(0.3)
    record = (await proxy.get("/admin/requests")).json["requests"][0]
    continuations = sum(attempt["purpose"] == "continuation" for attempt in record["attempts"])
    outcome = "error" if record["error"] else f"proved by call {continuations}" if continuations else "ended first"
    print(f"{outcome}: {''.join(pieces)!r}", flush=True)
    return outcome


async def main(program, model, temperature="0.8"):
    with tempfile.TemporaryDirectory() as home:
        first, second = LlamaServer(program, model, home), LlamaServer(program, model, home)
        cases = {f"case{n}-{after}": (topic, after) for n, topic in enumerate(TOPICS) for after in KILL_AFTER}
        # Each case has a model name of its own, so that earlier kills have not opened its circuit breaker.
        variables = {"ROTATOR_ALIASES": json.dumps({name: [f"one/{name}", f"two/{name}"] for name in cases})}
        variables |= {"ONE_API_BASE": first.url, "ONE_API_KEY": "k1", "TWO_API_BASE": second.url, "TWO_API_KEY": "k2"}
        async with contextlib.AsyncExitStack() as stack:
            await second.start()
            stack.push_async_callback(second.kill)
            command = await Command().start(Path(home), "serve", "--port", "0", **variables)
            stack.push_async_callback(command.kill)
            proxy, outcomes = Endpoint(await command.root(), None), Counter()
            stack.push_async_callback(proxy.aclose)
            for alias, (topic, after) in cases.items():
                await first.start()
                stack.push_async_callback(first.kill)
                outcomes[await trial(proxy, first, alias, topic, after, float(temperature))] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
