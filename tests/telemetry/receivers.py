"""A chat room's webhook and an OTLP collector, on loopback."""

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Receiver:
    """Keeps the bodies that it accepts. `steps` are statuses to refuse with, or events to wait for, used once each."""

    def __init__(self):
        self.bodies, self.steps, self.calls = [], [], 0

    async def start(self, stack):
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return self

    async def _handle(self, request):
        body, step = await request.read(), self.steps.pop(0) if self.steps else None
        self.calls += 1
        if isinstance(step, int):
            return web.Response(status=step)
        if step:
            await step.wait()
        self.bodies.append(body)
        return web.Response()

    def spans(self):
        exports = map(ExportTraceServiceRequest.FromString, self.bodies)
        scopes = [scope for export in exports for resource in export.resource_spans for scope in resource.scope_spans]
        return [span for scope in scopes for span in scope.spans]


def attributes(span):
    return {entry.key: getattr(entry.value, entry.value.WhichOneof("value")) for entry in span.attributes}
