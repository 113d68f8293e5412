"""What is known of models: in /v1/models, and in the notes on an alias's targets."""

import json
import re

import pytest

from rotator.providers.bundled import model_row
from rotator.providers.facts import model_facts
from rotator.providers.profiles import PROFILES
from tests.harness import ROOT, until
from tests.provider import error, reply

KNOWN, RETIRED = "gemini-flash-latest", "gemini-2.5-flash"
LISTED = [{"id": f"models/{KNOWN}"}, {"id": "own", "context_length": 4096}, {"id": "bare"}, {"id": "d-20260101"}]


@pytest.fixture
def gemini(provider):
    provider.script["*"] = reply({"data": LISTED})
    return {"GEMINI_API_BASE": provider.url, "GEMINI_API_KEY": "k", "MOCK_API_BASE": ""}


async def test_the_list_has_windows_modalities_and_prices_where_they_are_known(serve, gemini):
    own = {"ROTATOR_PROVIDERS": '{"gemini": {"models": {"own": {"price": {"input": 2, "output": 8}}}}}'}
    proxy = await serve("", **gemini, **own, ROTATOR_ALIASES=json.dumps({"both": [f"gemini/{KNOWN}", "gemini/own"]}))
    rows, table = {row["id"]: row for row in (await proxy.get("/v1/models")).json["data"]}, model_row("gemini", KNOWN)
    known, largest = rows[f"gemini/{KNOWN}"], table["max_input_tokens"]
    assert (known["context_window"], known["output_modalities"]) == (table["max_input_tokens"], ["text"])
    assert known["price"]["output"] == pytest.approx(table["output_cost_per_token"] * 1e6)
    assert {"text", "image"} <= set(known["input_modalities"])
    assert (rows["gemini/own"]["context_window"], rows["gemini/own"]["price"]["output"]) == (4096, 8)
    assert set(rows["gemini/bare"]) == {"id", "object", "created", "owned_by"}
    assert (rows["both"]["context_window"], rows["both"]["price"]) == (largest, known["price"])
    assert (await proxy.get("/v1beta/models/both")).json["inputTokenLimit"] == rows["both"]["context_length"] == largest
    assert (await proxy.anthropic.models.retrieve("both")).max_input_tokens == largest


async def test_a_retired_or_unlisted_target_is_noted_at_start_after_an_edit_and_by_check(
    spawn, command, provider, gemini, tmp_path
):
    targets = [f"gemini/{name}" for name in (KNOWN, RETIRED, "gone", "own:fast", "d")]
    (keys := tmp_path / "keys.env").write_text(f"ROTATOR_ALIASES={json.dumps({'fast': targets})}")
    proxy, checking = await spawn("", **gemini), await command("check", **gemini)
    assert await checking.wait() == 0
    await until(lambda: "gemini/gone is not among" in proxy.command.output)
    for said in (proxy.command.output, checking.output):
        assert f"gemini/{RETIRED} was retired on 20" in said
        assert re.findall(r"gemini/(\S+) is not among", said) == [RETIRED, "gone"]
    keys.write_text('ROTATOR_ALIASES={"fast": ["gemini/typo"]}')
    await until(lambda: "gemini/typo is not among" in proxy.command.output)
    assert len((await proxy.get("/admin/overview")).json["configuration"]["notices"]) == 1


async def test_a_list_that_cannot_be_had_proves_nothing(serve, provider):
    provider.script["*"] = error(403)
    proxy = await serve(ROTATOR_ALIASES='{"fast": ["mock/gone"]}', MOCK_MODELS="added")
    assert await proxy.services.catalog.unlisted_notes() == []


def test_the_manuals_examples_name_models_that_the_table_has_and_does_not_retire_soon():
    """The date is the release's, so that the test does not fail by itself one day."""
    pages = [ROOT / "README.md", ROOT / "keys.example.env", *(ROOT / "docs").glob("*.md")]
    pattern = r"(?<![\w/.-])(openai|gemini|anthropic|groq|mistral|cerebras)/([\w./-]*\w-[\w.-]*\w)(?![\w.-]*\*)"
    examples = {(page.name, *found) for page in pages for found in re.findall(pattern, page.read_text())}
    assert examples
    for page, provider, model in sorted(examples):
        facts = model_facts((PROFILES[provider].also or [provider])[0], model)
        assert facts.inputs and not "" < facts.retires < "2027-06", f"{page}: {provider}/{model}"
