import asyncio
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests import tiny_model

LINES = [f"text {number}" for number in range(300)]
ROWS = [[number, 1] for number in range(300)]


class Rig:
    """The command, and a provider that embeds "text 7" as [7, 1] until its quota is spent."""

    def __init__(self, folder):
        self.folder, self.env, self.processes = folder, {}, []
        self.seen, self.quota, self.hang, self.hung = [], 10_000, None, asyncio.Event()

    async def answer(self, request):
        self.body = await request.json()
        texts = self.body["input"]
        if self.hang in texts:
            self.hung.set()
            await asyncio.Event().wait()
        if "poison" in texts:
            return web.json_response({"error": {"message": "Input was flagged."}}, status=400)
        if len(self.seen) + len(texts) > self.quota:
            error = {"error": {"message": "Rate limit reached."}}
            return web.json_response(error, status=429, headers={"Retry-After": "3000"})
        self.seen += texts
        data = [{"index": i, "embedding": [float(text.split()[1]), 1.0]} for i, text in enumerate(texts)]
        usage = {"prompt_tokens": 2 * len(texts), "total_tokens": 2 * len(texts)}
        return web.json_response({"object": "list", "model": "m", "data": data, "usage": usage})

    def write(self, lines, name="in.txt"):
        (self.folder / name).write_text("\n".join(lines) + "\n")

    async def start(self, *options, name="in.txt", model="mock/m"):
        command = [sys.executable, "-m", "proxy", "embed", name, "--model", model, "--out", "v.npy", *options]
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        self.processes.append(await asyncio.create_subprocess_exec(*command, cwd=self.folder, env=self.env, **pipes))
        return self.processes[-1]

    async def run(self, *options, ok=True, **keywords):
        process = await self.start(*options, **keywords)
        output = (await asyncio.wait_for(process.communicate(), 60))[0].decode()
        assert (process.returncode == 0) == ok and "Traceback" not in output, output
        return output

    def rows(self):
        return np.load(self.folder / "v.npy").tolist()


@pytest.fixture
async def rig(tmp_path):
    rig, app = Rig(tmp_path), web.Application()
    app.router.add_post("/v1/embeddings", rig.answer)
    async with TestServer(app) as server:
        rig.env = {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "ROTATOR_STATE_DIR": str(tmp_path / "state"),
            "MOCK_API_BASE": f"http://127.0.0.1:{server.port}/v1",
            "ROTATOR_DRAIN_TIMEOUT": "0.2",
            "MOCK_API_KEY": "mock-key-0123456789",
        }
        yield rig
        for process in rig.processes:
            if process.returncode is None:
                process.kill()
                await process.wait()


async def test_json_lines_through_a_local_model(rig):
    texts = ["red cat", "dog", "red cat"]
    rig.write([json.dumps({"body": text}) for text in texts], "in.jsonl")
    folder = tiny_model.build(rig.folder / "tiny", prompts={"query": "query: "})
    rig.env["ROTATOR_LOCAL_MODELS"] = str(folder)
    await rig.run("--field=body", "--dimensions=4", "--prompt-name=query", name="in.jsonl", model=f"local/{folder}")
    wanted = [tiny_model.unit(tiny_model.expected(f"query : {text}")[:4]) for text in texts]
    np.testing.assert_allclose(rig.rows(), wanted, atol=1e-5)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
async def test_an_interrupted_run_resumes(rig, stop):
    rig.write(LINES)
    rig.hang = "text 250"
    process = await rig.start()
    await asyncio.wait_for(rig.hung.wait(), 60)
    if stop == signal.SIGKILL:
        assert "Another run" in await rig.run(ok=False)
    process.send_signal(stop)
    assert await asyncio.wait_for(process.wait(), 60) != 0
    assert not (rig.folder / "v.npy").exists()
    with pytest.raises(ValueError):
        np.load(rig.folder / "v.npy.partial")
    rig.hang, rig.seen = None, []
    assert "300 rows of 2 float32, 600 tokens" in await rig.run()
    assert rig.rows() == ROWS
    assert "text 0" not in rig.seen
    assert [path.name for path in rig.folder.glob("v.*")] == ["v.npy"]


async def test_a_spent_quota_keeps_the_rows_that_it_paid_for(rig):
    rig.write(LINES)
    # One call at a time, or a later row could take the last of the quota.
    rig.env |= {"MOCK_EMBED_BATCH": "4", "MOCK_CONCURRENCY": "1"}
    rig.quota = 100
    output = await rig.run(ok=False)
    assert "Saved 100 of 300 rows. Run the same command in 0:" in output


async def test_a_rejected_line_is_named_and_can_be_mended(rig):
    rig.write([*LINES[:99], "poison", *LINES[100:]])
    assert "in.txt, line 100:" in await rig.run("--input-type=document", ok=False)
    assert rig.body["input_type"] == "document"
    rig.write(LINES)
    rig.seen.clear()
    await rig.run("--input-type=document")
    assert rig.rows() == ROWS
    assert "text 0" not in rig.seen


async def test_a_bad_line_is_found_before_anything_is_sent(rig):
    rig.write([*(json.dumps({"text": line}) for line in LINES), "{"], "in.jsonl")
    assert "in.jsonl, line 301: bad JSON" in await rig.run(name="in.jsonl", ok=False)
    assert rig.seen == []
