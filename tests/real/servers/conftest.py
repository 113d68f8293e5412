from pathlib import Path

import pytest

from tests.real.servers.programs import CHAT_MODEL, CONTEXT, EMBEDDING_MODEL, llama_server, nginx, ollama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    template = ["--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja")]
    with llama_server(tmp_path_factory.mktemp("llama"), CHAT_MODEL, "-c", CONTEXT, "-np", 1, *template) as root:
        yield root


@pytest.fixture(scope="session")
def llama_embedder(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("embedder"), EMBEDDING_MODEL, "--embeddings") as root:
        yield root


@pytest.fixture(scope="session")
def guarded_ollama(tmp_path_factory):
    """Ollama checks no key, so nginx does that for it."""
    home = tmp_path_factory.mktemp("ollama")
    with ollama(home) as behind, nginx(home, behind) as root:
        yield root
