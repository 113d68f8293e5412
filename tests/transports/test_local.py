import asyncio
import hashlib
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rotator.errors import BadRequestError, ProviderError
from rotator.transports import local
from tests.harness import until
from tests.tiny_model import WIDTH, build, expected, states, unit

# Near enough in length to share a padded group, and out of order.
TEXTS = ["red green blue cat dog red", "cat", "dog dog blue green cat"]
PROMPTS = {"query": "query: ", "passage": "passage: "}


@pytest.fixture
async def models():
    models = local.LocalModels()
    yield models
    await models.aclose()


async def embed(models, folder, texts=TEXTS, **options):
    vectors, counts = await models.embed(str(folder), texts, **options)
    return np.array([np.frombuffer(vector, "<f4") for vector in vectors]), counts


def same(vectors, wanted):
    np.testing.assert_allclose(vectors, wanted, atol=1e-5)


async def test_a_bare_model_is_mean_pooled_and_normalised(models, tmp_path):
    texts = TEXTS * 100
    vectors, counts = await embed(models, build(tmp_path), texts)
    same(vectors, [expected(text) for text in texts])
    assert counts == [8, 3, 7] * 100


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0]),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda s: [*s.max(0), *s.mean(0)],
        ),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda s: s.mean(0) * np.sqrt(len(s))),
        ({"pooling_mode": "weightedmean"}, lambda s: np.arange(1, len(s) + 1) @ s / sum(range(len(s) + 1))),
        ({"pooling_mode": ["lasttoken", "cls"]}, lambda s: [*s[-1], *s[0]]),
    ],
)
async def test_pooling_follows_the_config(models, tmp_path, pooling, pool):
    vectors, _ = await embed(models, build(tmp_path, pooling=pooling, steps=[]))
    same(vectors, [pool(states(text)) for text in TEXTS])


async def test_a_graph_that_pools_for_itself_may_have_dense_layers(models, tmp_path):
    build(tmp_path, pooling={}, steps=["Dense", "Normalize"], output="sentence_embedding")
    same((await embed(models, tmp_path))[0], [unit(states(text).min(0)) for text in TEXTS])


async def test_neighbours_never_change_a_vector(models, tmp_path):
    together, _ = await embed(models, build(tmp_path, leaky=True))
    same(together, [(await embed(models, tmp_path, [text]))[0][0] for text in TEXTS])


async def test_prompts(models, tmp_path):
    config = {"prompts": PROMPTS, "default_prompt_name": "passage"}
    build(tmp_path, files={"config_sentence_transformers.json": config})
    vectors, counts = await embed(models, tmp_path, prompt_name="query")
    same(vectors, [expected(f"query : {text}") for text in TEXTS])
    assert counts == [10, 5, 9]
    same((await embed(models, tmp_path, ["cat"]))[0], [expected("passage : cat")])
    with pytest.raises(BadRequestError, match="query, passage"):
        await embed(models, tmp_path, prompt_name="nope")


async def test_a_task_chooses_the_models_own_prompt(serve, tmp_path):
    folder = build(tmp_path / "model", prompts=PROMPTS)
    proxy = await serve(ROTATOR_LOCAL_MODELS=folder)
    for task, text in {"query": "query : cat", "document": "passage : cat", "clustering": "cat"}.items():
        answer = await proxy.embed("cat", f"local/{folder}", input_type=task)
        same(answer.json["data"][0]["embedding"], expected(text))


@pytest.mark.parametrize("refusal", [{"truncate": False}, {"truncate": "NONE"}, {"truncation": False}])
async def test_a_long_text_that_may_not_be_truncated_fails_only_its_caller(serve, tmp_path, refusal):
    folder = build(tmp_path / "model", files={"sentence_bert_config.json": {"max_seq_length": 5}})
    client = (await serve(ROTATOR_LOCAL_MODELS=folder)).client
    inputs = ["red green blue", ["cat", "red green blue" + " " * 2000 + "dog"]]
    asked = [client.aembedding(model=f"local/{folder}", input=given, **refusal) for given in inputs]
    fits, long = await asyncio.gather(*asked, return_exceptions=True)
    same(fits.data[0].embedding, expected("red green blue"))
    assert (long.status, long.param) == (400, "input[1]") and "5 tokens" in str(long)


@pytest.mark.parametrize("each", [1, 200])
async def test_a_query_does_not_wait_for_a_bulk_jobs_call(serve, tmp_path, monkeypatch, each):
    from rotator.transports.onnx_encoder import Encoder

    def held_if_bulk(self, tokens, *others):
        if len(tokens) > 1:
            running.set()
            release.wait(20)
        return run(self, tokens, *others)

    folder = build(tmp_path / "model")
    proxy, model = await serve(ROTATOR_LOCAL_MODELS=folder), f"local/{folder}"
    await proxy.embed("dog", model)
    run, running, release = Encoder.run, threading.Event(), threading.Event()
    monkeypatch.setattr(Encoder, "run", held_if_bulk)
    passages = [f"{'red ' * 50}{number}" for number in range(200)]
    requests = [passages[first : first + each] for first in range(0, 200, each)]
    bulk = asyncio.gather(*(proxy.client.aembedding(model=model, input=texts) for texts in requests))
    await until(running.is_set)
    try:
        query = await asyncio.wait_for(proxy.embed("cat", model), 10)
        assert not bulk.done()
    finally:
        release.set()
    same(query.json["data"][0]["embedding"], expected("cat"))
    assert sum(len(answer.data) for answer in await bulk) == 200


async def test_a_prompt_can_be_left_out_of_pooling(models, tmp_path):
    build(tmp_path, prompts=PROMPTS, pooling={"include_prompt": False})
    vectors, _ = await embed(models, tmp_path, prompt_name="query")
    same(vectors, [unit(states(text)[1:].mean(0)) for text in TEXTS])


async def test_dimensions_truncate_and_renormalise(models, tmp_path):
    vectors, _ = await embed(models, build(tmp_path), dimensions=3)
    same(vectors, [unit(expected(text)[:3]) for text in TEXTS])
    with pytest.raises(BadRequestError, match=f"1 to {WIDTH}"):
        await embed(models, tmp_path, dimensions=WIDTH + 1)


@pytest.mark.parametrize(
    ("files", "kept"),
    [
        ({"sentence_bert_config.json": {"max_seq_length": 5, "do_lower_case": True}}, "red green blue"),
        ({"tokenizer_config.json": {"model_max_length": 5, "truncation_side": "left"}}, "cat dog cat"),
        ({"config.json": {"max_position_embeddings": 6}}, "RED green blue dog"),
    ],
)
async def test_long_text_is_truncated_on_request(models, tmp_path, files, kept):
    build(tmp_path, files={"tokenizer_config.json": {"model_max_length": 9}} | files)
    vectors, counts = await embed(
        models, tmp_path, ["RED" + " " * 2000 + "green blue" + " dog cat" * 5000], truncate=True
    )
    same(vectors, [expected(kept)])
    assert counts == [len(kept.split()) + 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pooling": {}, "steps": ["Dense"]}, "Dense"),
        ({"pooling": {"pooling_mode": "median"}}, "median"),
        ({"output": "logits"}, "logits"),
        ({"files": {"modules.json": [{"type": "custom.Transformer", "path": ""}]}}, "custom.Transformer"),
        ({"files": {"sentence_bert_config.json": {"modality_config": {"message": {}}}}}, "chat template"),
    ],
)
async def test_what_cannot_be_computed_is_refused(models, tmp_path, options, cause):
    with pytest.raises(ProviderError, match=cause) as caught:
        await embed(models, build(tmp_path, **options))
    assert caught.value.status == 503


async def test_broken_unicode_is_the_callers_error(models, tmp_path):
    with pytest.raises(BadRequestError, match="Unicode"):
        await embed(models, build(tmp_path), ["cat \ud800"])


async def test_a_failed_load_is_tried_again(models, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "RETRY_AFTER", 0)
    with pytest.raises(ProviderError, match="ONNX export"):
        await embed(models, tmp_path)
    same((await embed(models, build(tmp_path), ["cat"]))[0], [expected("cat")])


async def test_a_missing_extra_is_named(models, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "rotator.transports.onnx_encoder", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ProviderError, match=r"rotator-proxy\[local\]"):
        await embed(models, tmp_path)


async def test_a_model_is_held_until_idle(models, tmp_path):
    brief = local.LocalModels(idle_seconds=0)
    build(tmp_path)
    for each in (models, brief):
        await embed(each, tmp_path)
    shutil.rmtree(tmp_path / "onnx")
    await embed(models, tmp_path)
    with pytest.raises(ProviderError, match="ONNX export"):
        await embed(brief, tmp_path)
    await brief.aclose()


@pytest.fixture
async def hub(tmp_path):
    """A model hub on loopback that serves the folders under `root`. The model `org/slow` never answers."""
    root, requests, commit = tmp_path / "hub", [], "a" * 40

    async def listing(request):
        folder = root / "org" / request.match_info["model"]
        if folder.name == "slow":
            await asyncio.Event().wait()
        if not folder.exists():
            raise web.HTTPNotFound(headers={"X-Error-Code": "RepoNotFound"})
        names = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
        requests.append(folder.name)
        return web.json_response({"id": f"org/{folder.name}", "sha": commit, "siblings": names})

    async def file(request):
        requests.append(name := "{model}/{name}".format(**request.match_info))
        body = (root / "org" / name).read_bytes()
        return web.Response(body=body, headers={"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})

    async def run(code, **variables):
        """Run in a process of its own, because the hub client reads its settings on import."""
        program = f"""
import asyncio
from rotator.transports import local
models = local.LocalModels()
async def count(model):
    try:
        print((await models.embed(model, ["cat " * 20], truncate=True))[1])
    except local.ProviderError as error:
        print(error.status, error)
async def main():
    {code}
asyncio.run(main())"""
        env = {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.port}",
            "HF_HOME": str(tmp_path / "cache"),
            **variables,
        }
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, env=env, stdout=-1)
        try:
            # Shorter than the hub client's own timeout, which would also end a hung download.
            out, _ = await asyncio.wait_for(process.communicate(), 18)
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0
        return out.decode().splitlines()

    app = web.Application()
    app.router.add_get("/api/models/org/{model}", listing)
    app.router.add_get("/org/{model}/resolve/{commit}/{name:.+}", file)
    async with TestServer(app) as server:
        yield SimpleNamespace(root=root / "org", requests=requests, run=run)


async def test_an_export_borrows_its_originals_settings_and_then_works_offline(hub):
    build(hub.root / "tiny", pooling={}, files={"sentence_bert_config.json": {"max_seq_length": 6}})
    for name in ("tiny-ONNX", "tuned"):
        build(hub.root / name, files={"onnx/model_quantized.onnx": {}})
        (hub.root / name / "README.md").write_text("---\nbase_model: org/tiny\n---\n")
    code = "await count('org/tiny-ONNX'); await count('org/tuned')"
    assert await hub.run(code) == ["[6]", "[22]"]
    assert not {"tiny/onnx/model.onnx", "tuned/onnx/model_quantized.onnx"} & set(hub.requests)
    hub.requests.clear()
    assert await hub.run(code) == ["[6]", "[22]"]
    assert hub.requests == []


async def test_offline_a_model_that_another_tool_cached_loads_or_names_what_is_missing(hub, tmp_path):
    def cached(name, **options):
        home = tmp_path / "cache" / "hub" / f"models--org--{name}"
        (home / "refs").mkdir(parents=True)
        (home / "refs" / "main").write_text("b" * 40)
        return build(home / "snapshots" / ("b" * 40), **options)

    cached("tiny", pooling={}, files={"sentence_bert_config.json": {"max_seq_length": 6}})
    (cached("tiny-ONNX") / "README.md").write_text("---\nbase_model: org/tiny\n---\n")
    (cached("lost-ONNX") / "README.md").write_text("---\nbase_model: org/lost\n---\n")
    cached("partial", pooling={})
    cached("bare")
    names = ["tiny", "tiny-ONNX", "lost-ONNX", "partial", "bare", "absent"]
    lines = await hub.run("; ".join(f"await count('org/{name}')" for name in names), HF_HUB_OFFLINE="1")
    assert lines[:2] == ["[6]", "[6]"] and hub.requests == []
    lacks = ["1_Pooling/config.json of org/lost.", "sentence_bert_config.json of", "README.md of", "onnx/model.onnx"]
    assert all(line.startswith("503") and name in line for line, name in zip(lines[2:], lacks, strict=True))


async def test_a_hung_download_holds_up_nothing(hub):
    build(hub.root / "tiny")
    ready, missing, late, closed = await hub.run(
        "waiter = asyncio.create_task(count('org/slow')); await count('org/tiny'); await count('org/typo'); "
        "local.LOAD_WAIT = 0.01; await count('org/slow'); await models.aclose(); await waiter"
    )
    assert ready == "[22]"
    assert missing.startswith("503") and "Check the name" in missing
    assert late.startswith("503") and "still loading" in late
    assert closed.startswith("503") and "shutting down" in closed
