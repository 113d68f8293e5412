import asyncio
import io
import sys
from types import SimpleNamespace

import pytest

from proxy.cli import main


@pytest.fixture
def rotator(monkeypatch, capsys):
    """Run a short command in a thread of this process, which takes a tenth of the time of a new one."""

    def status_of_main():
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code

    async def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["rotator", *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = await asyncio.to_thread(status_of_main)
        return SimpleNamespace(status=status, said="".join(capsys.readouterr()))

    return run
