"""OpenTelemetry, and the canaries for everything that leaves a request behind."""

import pytest

from proxy.telemetry.tracing import open_spans
from tests.harness import until
from tests.provider import OPENING, REVOKED, chunk, error, stream
from tests.store.support import warnings
from tests.telemetry.receivers import attributes

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def traced(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")


async def spans(collector, count):
    await until(lambda: len(collector.spans()) >= count)
    return collector.spans()


async def test_a_request_and_its_attempts_join_the_callers_trace(traced, serve, provider, collector):
    provider.script = {"a": REVOKED}
    proxy = await serve(ROTATOR_ALIASES__FAST="mock/m")
    await proxy.chat("fast", headers={"Traceparent": f"00-{TRACE}-{PARENT}-01"})
    refused, answered, request = found = await spans(collector, 3)
    assert [span.name for span in found] == ["chat m", "chat m", "chat fast"]
    assert {span.trace_id.hex() for span in found} == {TRACE}
    assert [span.parent_span_id for span in found] == [request.span_id, request.span_id, bytes.fromhex(PARENT)]
    assert [span.status.code for span in found] == [refused.status.STATUS_CODE_ERROR, 0, 0]
    assert attributes(refused)["error.type"] == "bad_key"
    assert attributes(answered).items() >= {"gen_ai.provider.name": "mock", "gen_ai.usage.input_tokens": 7}.items()
    assert attributes(request).items() >= {"gen_ai.operation.name": "chat", "gen_ai.request.model": "fast"}.items()
    assert request.start_time_unix_nano < refused.start_time_unix_nano < answered.start_time_unix_nano


async def test_the_callers_choice_not_to_sample_holds_and_a_bad_header_begins_a_trace(traced, serve, collector):
    proxy = await serve()
    await proxy.chat(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    await proxy.embed("text", headers={"traceparent": "nonsense"})
    attempt, request = await spans(collector, 2)
    assert (attempt.name, request.name, request.parent_span_id) == ("embeddings e", "embeddings mock/e", b"")


async def test_a_streams_attempt_lasts_until_it_breaks(traced, serve, provider, collector):
    provider.script = {"*": stream(OPENING, chunk("Hello"), cut=True)}
    await (await serve(ROTATOR_CONTINUE="false")).chat(stream=True)
    attempt, request = await spans(collector, 2)
    assert [attributes(span)["error.type"] for span in (attempt, request)] == ["provider_down", "stream_interrupted"]
    assert attempt.end_time_unix_nano - attempt.start_time_unix_nano >= 0.05e9  # the provider's pause before the cut


@pytest.mark.parametrize("route", ["chat", "embed"])
async def test_usage_is_on_one_span_only(traced, serve, collector, route):
    proxy = await serve()
    await (proxy.chat() if route == "chat" else proxy.embed("abcdef"))
    attempt, request = map(attributes, await spans(collector, 2))
    assert (attempt["gen_ai.usage.input_tokens"], attempt["gen_ai.usage.cache_write.input_tokens"]) == (7, 0)
    assert request["rotator.client"] == "default" and not [name for name in request if "usage" in name]


@pytest.mark.parametrize(("name", "value"), [("OTEL_SDK_DISABLED", "True"), ("OTEL_TRACES_EXPORTER", "none")])
def test_the_standard_variables_turn_it_off(traced, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert open_spans() is None


def test_an_exporter_that_is_not_installed_is_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "pigeon")
    assert open_spans() is None and "pigeon" in warnings(caplog)[0]


async def test_nothing_is_imported_when_it_is_off(spawn):
    proxy = await spawn(PYTHONPROFILEIMPORTTIME=1)
    assert (await proxy.chat()).status == 200
    assert "proxy.telemetry.tracing" in proxy.command.output and "opentelemetry" not in proxy.command.output


async def test_no_key_or_prompt_reaches_a_span_an_alert_or_the_store(
    traced, serve, provider, collector, hook, tmp_path
):
    keys, prompt = ["sk-canaryKEY0123456789abcdef", "sk-canaryKEYfedcba9876543210"], "PROMPT-zebra7731"

    def quoting(status, **fields):
        return lambda call: error(status, f"{call.key} cannot take '{prompt}' in {call.body}", **fields)(call)

    def breaking(call):
        return stream(OPENING, chunk("Hello"), 0.02, {"error": {"message": f"{call.key} {prompt}"}})(call)

    provider.script = {keys[0]: quoting(401, code="invalid_api_key"), keys[1]: [quoting(400, code=prompt), breaking]}
    proxy = await serve(
        "", MOCK_API_KEYS=",".join(keys), ROTATOR_WEBHOOK_URL=hook.url, ROTATOR_STATE_DIR=tmp_path / "s"
    )
    for streamed in (False, True, False):
        await proxy.chat(messages=[{"role": "user", "content": prompt}], stream=streamed)
    await until(lambda: hook.bodies)
    await spans(collector, 3 + len(provider.calls))
    pages = [(await proxy.get(f"/admin/{path}")).content for path in ("requests", "usage?format=csv")]
    await proxy.client.aclose()
    stored = [file.read_bytes() for file in (tmp_path / "s").iterdir()]
    for place in (collector.bodies, pages, stored):
        assert b"cannot take" in b"".join(place)
    everything = b"".join([*collector.bodies, *hook.bodies, *pages, *stored])
    assert b"canaryKEY" not in everything and b"zebra" not in everything
