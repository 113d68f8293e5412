"""What can be tried here of Windows and of the image. Certificates and forward proxies are in tests/transports."""

import asyncio
import re
import subprocess
import sys

from tests.harness import ROOT, free_port


async def test_it_serves_and_finds_itself_without_what_windows_lacks(spawn, command, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import asyncio, os, signal, socket, subprocess, sys, uuid, multiprocessing.connection
import aiohttp.web, platformdirs, redis.asyncio, pydantic_settings, prometheus_client, numpy
from filelock import SoftFileLock, Timeout
platformdirs.user_state_path()
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "uvloop", "pwd", "grp", "termios"]))
del os.fork, os.killpg, os.chown, os.geteuid, signal.SIGHUP, signal.SIGKILL, socket.SO_REUSEPORT
del asyncio.unix_events._UnixSelectorEventLoop.add_signal_handler
""")
    windows = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    proxy = await spawn(**windows)
    assert [(await proxy.chat()).status, (await proxy.embed("x")).status] == [200, 200]
    workers = await command("serve", "--port", "0", "--workers", "2", **windows)
    launched = await command("launch", "codex", "--print", **windows)
    assert await workers.wait() == 2 and "On Windows, processes cannot share a port" in workers.output
    assert await launched.wait() == 0 and proxy.url in launched.output


async def test_the_images_health_check_passes_a_forward_proxy_by(serve):
    proxy = await serve()
    line = re.search(r"HEALTHCHECK CMD (.*)", (ROOT / "Dockerfile").read_text())[1]
    line = line.replace("http://127.0.0.1:7860", proxy.root).replace("python", sys.executable)
    dead = dict.fromkeys(("HTTP_PROXY", "http_proxy"), f"http://127.0.0.1:{free_port()}")
    await asyncio.to_thread(subprocess.run, line, shell=True, env=dead, check=True)
