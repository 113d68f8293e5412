"""Start, pin, watch and stop the processes of one scenario."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp

from bench import answers

ROOT = Path(__file__).resolve().parent.parent
CORES = sorted(os.sched_getaffinity(0))
LOAD_CORE, GATEWAY_CORE = CORES[0], CORES[-1]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


async def until(check: Callable[[], Awaitable[bool]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if await check():
            return True
        await asyncio.sleep(0.01)
    return False


class Server:
    """A process group with its own folder, home and log, and no variables but those given."""

    def __init__(self, name: str, folder: Path, port: int):
        self.name, self.folder, self.port = name, folder, port
        self.url = f"http://127.0.0.1:{port}"
        self.log = folder / "output.log"
        self.headers = {"Authorization": f"Bearer {answers.CLIENT_KEY}", "Content-Type": "application/json"}
        self.prefix = ""  # what goes before a model's name
        self.warm_up = 2  # seconds of load before it is timed
        self.process: subprocess.Popen | None = None

    async def start(self, *command: object, env: dict | None = None, cores=(LOAD_CORE,)) -> "Server":
        self.started = time.monotonic()
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(  # noqa: ASYNC220 - returns at once
                [shutil.which("taskset"), "-c", ",".join(map(str, cores)), *map(str, command)],
                env={"HOME": str(self.folder)} | {name: str(value) for name, value in (env or {}).items()},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if not await until(self._listening, 120):
            raise RuntimeError(f"{self.name} did not start")
        return self

    async def _listening(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} exited with status {self.process.returncode}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self) -> None:
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(30)
            self.process = None

    def pids(self) -> list[int]:
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.process.pid:
                    found.append(pid)
        return found

    def cpu(self) -> float:
        # The id that clock_getcpuclockid(3) returns: /proc counts only in steps of 10 ms.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids())

    def memory(self, peak: bool = False) -> float:
        """Resident megabytes."""
        status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in self.pids())
        return sum(map(int, re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status))) * 1024 / 1e6

    def sockets(self) -> int:
        count = 0
        for file in (file for pid in self.pids() for file in Path(f"/proc/{pid}/fd").iterdir()):
            with suppress(FileNotFoundError):
                count += os.readlink(file).startswith("socket:")
        return count

    def tail(self) -> str:
        return f"--- {self.name}\n{self.log.read_text(errors='replace')[-1500:]}"


class Rig:
    def __init__(self, rounds: int, seconds: float, trace: Path | None = None):
        self.rounds, self.seconds, self.trace = rounds, seconds, trace
        self.servers: list[Server] = []
        self.failed_peers: list[str] = []

    @contextmanager
    def trying_a_peer(self) -> Iterator[None]:
        """A peer that fails to start or to answer is reported, and is no miss of ours."""
        try:
            yield
        except (RuntimeError, OSError, aiohttp.ClientError) as error:
            print(f"  a peer failed: {error}\n{self.servers[-1].tail()}")
            self.failed_peers.append(self.servers[-1].name)

    async def __aenter__(self) -> "Rig":
        self.folder = Path(tempfile.mkdtemp(prefix="rotator-bench-"))
        self.connect()
        return self

    async def __aexit__(self, *_) -> None:
        for server in self.servers:
            server.kill()
        shutil.rmtree(self.folder)
        await self.http.close()

    def connect(self) -> None:
        timeout = aiohttp.ClientTimeout(total=120)
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)

    async def get(self, server: Server, path: str) -> dict:
        async with self.http.get(server.url + path, headers=server.headers) as reply:
            return await reply.json()

    def server(self, name: str) -> Server:
        self.servers.append(Server(name, Path(tempfile.mkdtemp(dir=self.folder)), free_port()))
        return self.servers[-1]

    async def nginx(self) -> Server:
        """The instant upstream."""
        server = self.server("nginx")
        config = (ROOT / "bench/nginx.conf").read_text().replace("@PORT@", str(server.port))
        (server.folder / "nginx.conf").write_text(config.replace("@ANSWER@", answers.FIXED))
        return await server.start(shutil.which("nginx"), "-p", server.folder, "-c", "nginx.conf")

    async def upstream(self, module: str = "bench.upstream", **script: object) -> Server:
        """A scripted upstream. For the usual one, the arguments are the fields of `upstream.Provider`."""
        server = self.server("upstream")
        command = [sys.executable, "-m", module, server.port, json.dumps(script)]
        return await server.start(*command, env={"PYTHONPATH": ROOT})

    async def redis(self, again: Server | None = None) -> Server:
        server = again or self.server("redis")
        server.url = f"redis://127.0.0.1:{server.port}"
        options = ["--bind", "127.0.0.1", "--port", server.port, "--save", ""]
        return await server.start(shutil.which("redis-server"), *options)
