"""The programs that these tests start. They run in .venv-real; the proxy runs from .venv, as it does for users."""

import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

from tests.harness import ROOT, Command, Endpoint

REAL = ROOT / ".venv-real"
ROTATOR = ROOT / ".venv/bin/rotator"
MODELS = {name: os.environ[name] for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE")}
LOCAL, ORIGINAL = "local/Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"


class Program(Command):
    async def start(self, *arguments, **variables):
        self.output = ""
        self.process = await asyncio.create_subprocess_exec(
            *arguments,
            cwd=Path.home(),
            env={"HOME": str(Path.home()), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = asyncio.create_task(self._read())
        return self


async def output_of(*arguments, **variables):
    """Run a program to its end. It must succeed."""
    process = await asyncio.create_subprocess_exec(
        *arguments, cwd=Path.home(), env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), 900)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    assert process.returncode == 0, (output + errors).decode()
    return output.decode()


@contextlib.asynccontextmanager
async def running_proxy(state, **variables):
    async with contextlib.AsyncExitStack() as stack:
        program = await Program().start(ROTATOR, "serve", "--port", "0", ROTATOR_STATE_DIR=str(state), **variables)
        stack.push_async_callback(program.kill)
        endpoint = Endpoint(await program.root(), variables.get("PROXY_API_KEY"))
        stack.push_async_callback(endpoint.aclose)
        yield endpoint
