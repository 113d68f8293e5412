"""Starts llama-server, Ollama and nginx, each on loopback with a temporary home."""

import contextlib
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from tests.harness import ROOT, free_port

SERVERS = ROOT / ".venv-servers"
CHAT_MODEL, EMBEDDING_MODEL = SERVERS / "SmolLM2-135M-Instruct.gguf", SERVERS / "all-MiniLM-L6-v2.gguf"
KEY, CONTEXT = "the-right-key", 1024

OLLAMA_TEMPLATE = """{{ if .Tools }}<|im_start|>system
You can call these functions:
{{ range .Tools }}{{ .Function }}
{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ if eq .Role "tool" }}user{{ else }}{{ .Role }}{{ end }}
{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
NGINX = """
    user root root; daemon off; master_process off; pid nginx.pid; error_log stderr crit; events {{}}
    http {{
        client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
        log_format status $status; access_log statuses.log status;
        limit_req_zone $http_authorization zone=keys:1m rate={rate};
        server {{
            listen 127.0.0.1:{port};
            location = /ready {{ return 200; access_log off; }}
            location / {{
                if ($http_authorization !~ "^Bearer {key}") {{ return 401; }}
                limit_req zone=keys burst={burst} nodelay;
                proxy_buffering off;
                proxy_set_header Authorization "Bearer {key}";
                proxy_pass {behind};
            }}
        }}
    }}
"""


def program(name):
    installed = (shutil.which(name, path=folder / "bin") for folder in (SERVERS / name, SERVERS))
    if not (found := next(filter(None, installed), None) or shutil.which(name)):
        pytest.skip(f"{name} is not installed")
    return found


@contextlib.contextmanager
def running(command, home, ready_url, **variables):
    with (home / f"{Path(command[0]).name}.log").open("ab") as log:
        process = subprocess.Popen([*map(str, command)], env={"HOME": str(home), **variables}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while ready_url and not answers(ready_url):
            assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start; see {home}"
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        process.wait()


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


@contextlib.contextmanager
def llama_server(home, model, *options, waits=True):
    root = f"http://127.0.0.1:{(port := free_port())}"
    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", port, "--api-key", KEY, *options]
    with running(command, home, waits and f"{root}/health"):
        yield root


@contextlib.contextmanager
def ollama(home):
    """It has the models `chat` and `embed`."""
    root = f"http://127.0.0.1:{free_port()}"
    variables = {"OLLAMA_HOST": root, "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    with running([program("ollama"), "serve"], home, root, **variables):
        files = {"chat": f'FROM {CHAT_MODEL}\nTEMPLATE """{OLLAMA_TEMPLATE}"""', "embed": f"FROM {EMBEDDING_MODEL}"}
        for name, text in files.items():
            (home / "Modelfile").write_text(text)
            command = [program("ollama"), "create", name, "-f", home / "Modelfile"]
            subprocess.run(command, env={"HOME": str(home), **variables}, check=True, capture_output=True, timeout=120)
        yield root


@contextlib.contextmanager
def nginx(home, behind, rate="1000r/s", burst=1000):
    """It takes any key that begins with the right one, and limits each. Its limiter says 503, with no Retry-After."""
    root = f"http://127.0.0.1:{(port := free_port())}"
    (home / "nginx.conf").write_text(NGINX.format(port=port, behind=behind, rate=rate, burst=burst, key=KEY))
    with running([program("nginx"), "-p", home, "-c", "nginx.conf"], home, f"{root}/ready"):
        yield root
