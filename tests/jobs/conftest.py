import io
import sys
from types import SimpleNamespace

import pytest

from proxy.cli import main
from tests.threaded import threaded_provider


@pytest.fixture
def upstream(monkeypatch, tmp_path):
    """The provider of `rotator`. The caches are off, so that only the job itself can save a second payment."""
    with threaded_provider() as provider:
        variables = {"MOCK_API_BASE": provider.url, "MOCK_API_KEY": "a", "ROTATOR_CACHE_MB": "0"}
        for name, value in (variables | {"ROTATOR_STATE_DIR": str(tmp_path / "state")}).items():
            monkeypatch.setenv(name, value)
        yield provider


@pytest.fixture
def rotator(upstream, monkeypatch, capsys):
    """Run the command in this process, which is far quicker than starting one, and return all that it printed."""

    def run(*arguments, status=0, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["rotator", *arguments])
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(io.BytesIO(stdin))))
        with pytest.raises(SystemExit) as ended:
            main()
        output = "".join(capsys.readouterr())
        assert ended.value.code == status, output
        return output

    return run


@pytest.fixture
def embed(rotator):
    def run(file="in.txt", *options, out="v.npy", model="mock/e", **expected):
        return rotator("embed", file, "--model", model, "--out", out, *options, **expected)

    return run
