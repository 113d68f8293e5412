"""The programs that these tests start. The proxy runs from .venv, as it does for users."""

import asyncio
import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.harness import ROOT, Command, Endpoint

REAL, CLIENTS = ROOT / ".venv-real", ROOT / ".venv-clients"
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


async def output_of(*arguments, folder=None, seconds=900, statuses=(0,), with_errors=False, **variables):
    """Run a program to its end. It must exit with one of `statuses`."""
    process = await asyncio.create_subprocess_exec(
        *arguments,
        cwd=folder or Path.home(),
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if with_errors else subprocess.PIPE,
        start_new_session=True,
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode in statuses, (output + (errors or b"")).decode()
    return output.decode()


@contextlib.asynccontextmanager
async def running_proxy(state, **variables):
    async with contextlib.AsyncExitStack() as stack:
        variables |= {"ROTATOR_STATE_DIR": str(state), "PYTHONPATH": str(ROOT)}
        program = await Program().start(ROTATOR, "serve", "--port", "0", **variables)
        stack.push_async_callback(program.kill)
        endpoint = Endpoint(await program.root(), variables.get("PROXY_API_KEY"))
        stack.push_async_callback(endpoint.aclose)
        yield endpoint
