"""The manual's examples run, its links lead somewhere, and its error codes exist."""

import asyncio
import os
import re
import sys
from pathlib import Path

import numpy as np

from tests.harness import ROOT, TEXT
from tests.provider import reply

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


async def test_the_examples_of_the_guide_and_the_readme_run(serve, provider, monkeypatch, capsys, tmp_path):
    async def listing(call):
        return await reply({"data": [{"id": "openai/gpt-oss-120b"}]})(call) if call.path.endswith("/models") else None

    provider.script, names = {"*": listing}, {}
    for name in ("GROQ", "OPENAI"):
        monkeypatch.setenv(f"{name}_API_BASE", provider.url)
    proxy = await serve("", MOCK_API_BASE="", ROTATOR_STATE_DIR="")
    shell = f'rotator() {{ "{sys.executable}" -m proxy "$@"; }}; curl() {{ command curl -sSf "$@"; }}; set -e\n'
    examples = blocks("docs/guide.md")
    examples[2:2] = [block for block in blocks("README.md") if block[0] == "python"]
    for language, written in examples:
        text = written.replace("http://127.0.0.1:8000", proxy.root).replace("http://gpu:8000", provider.root)
        if language == "python":
            await asyncio.to_thread(exec, text, names)
        elif language == "sh":
            variables = {**os.environ, "PYTHONPATH": str(ROOT)}
            process = await asyncio.create_subprocess_exec("sh", "-c", shell + text, env=variables)
            assert await process.wait() == 0, written
        else:
            path = Path({"dotenv": "keys.env", "toml": "rotator.toml"}[language])
            path.write_text((path.read_text() if path.exists() else "") + text)
            await proxy.reloader.reload()
            assert proxy.reloader.refused is None and proxy.reloader.notices == [], written
    assert capsys.readouterr().out.count(TEXT) == 4 and len(np.load("vectors.npy")) == 2


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall("(?m)^#+ (.*)", page.read_text())
    }


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:|data:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_every_error_code_that_has_advice_is_one_that_is_sent():
    source = "".join(path.read_text() for folder in ("proxy", "rotator") for path in (ROOT / folder).rglob("*.py"))
    codes = re.findall(r"(?m)^\| [^|]+ \| `(\w+)` \|", (ROOT / "docs/errors.md").read_text())[1:]
    assert len(codes) > 10 and [code for code in codes if not re.search(rf'code ?= ?"{code}"|"{code}",', source)] == []
