"""What the strict providers have in common: the server, and the conversation as a script sees it."""

import base64
import json
import re
import secrets
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Call:
    name: str
    arguments: dict


@dataclass
class Result:
    call: Call
    output: str


@dataclass
class Conversation:
    """What a request said, in no dialect."""

    tools: dict[str, dict] = field(default_factory=dict)  # each function's schema, by name
    results: list[Result] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # in base64
    signatures: set[str] = field(default_factory=set)  # the provider's own, which came back
    must_call: bool = False
    has_reasoning: bool = True

    def says(self, words):
        return any(words in text for text in self.texts)


@dataclass
class Turn:
    """What the model says next."""

    reasoning: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)


class Refused(Exception):
    """An error reply."""

    def __init__(self, message, status=400, param=None, code=None):
        super().__init__(message)
        self.message, self.status, self.param, self.code = message, status, param, code


INVALID_KEY = Refused("Invalid API key.", 401, code="invalid_api_key")


def require(condition, message, **details):
    if not condition:
        raise Refused(message, **details)


def names(text):
    return frozenset(text.split())


def matches(pattern, value):
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def pieces(text):
    """Short enough to part an escape sequence in a tool's arguments."""
    return [text[start : start + 7] for start in range(0, len(text), 7)]


class StrictProvider:
    """A loopback server for one wire. It checks each request, and answers with the turn that `script` gives.

    A subclass supplies `read`, `whole`, `events` and `error`. It is known to the proxy as `name`; under any other
    name it is a provider that the proxy has never heard of.
    """

    name: str
    model: str
    wire: str  # the value of <P>_WIRE
    base_path = "/v1"
    route: str
    key_header = "Authorization"
    named_events = False

    def __init__(self, script, name=None):
        self.script = script
        self.unknown_to_proxy = name is not None
        self.name = name or self.name
        self.key = "key-" + secrets.token_hex(12)
        self.revoked_key = "key-" + secrets.token_hex(12)
        self.calls_on_revoked_key = 0
        self.limited = lambda conversation: False  # whether to answer 429
        self.spent = lambda conversation: False  # likewise, for the rest of the day
        self.listed = None  # the rows of its list of models, if it has one
        self.answered = []  # of Conversation
        self.refusals = []  # of (message, body)
        self.issued = {}  # each signature, and the reasoning that it signs

    @property
    def target(self):
        return f"{self.name}/{self.model}"

    @property
    def variables(self):
        """What the proxy needs to reach it."""
        prefix = self.name.upper()
        variables = {f"{prefix}_API_BASE": self.root + self.base_path, f"{prefix}_API_KEY": self.key}
        if self.unknown_to_proxy:
            variables[f"{prefix}_WIRE"] = self.wire
        return variables

    async def __aenter__(self):
        app = web.Application(client_max_size=2**25)
        app.router.add_post(self.route, self._serve)
        if self.listed:
            app.router.add_get("/{base:.*}/models", self._list)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.root = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _list(self, request):
        return web.json_response({"models" if request.path == "/v1beta/models" else "data": self.listed})

    async def _serve(self, request):
        body = await request.json()
        if self._key_in(request) == self.revoked_key:
            self.calls_on_revoked_key += 1
            return web.json_response(self.error(INVALID_KEY), status=INVALID_KEY.status)
        try:
            conversation = self._accept(request, body)
            turn = self.script(conversation)
        except Refused as refused:
            self.refusals.append((refused.message, body))
            return web.json_response(self.error(refused), status=refused.status)
        if self.limited(conversation):
            limit = Refused("Rate limit reached for requests.", 429, code="rate_limit_exceeded")
            return web.json_response(self.error(limit), status=429, headers={"Retry-After": "1"})
        if self.spent(conversation):
            limit = Refused("Rate limit reached on requests per day (RPD). Please try again in 4h36m.", 429)
            return web.json_response(self.error(limit), status=429)
        self.answered.append(conversation)
        if not conversation.has_reasoning:
            turn.reasoning = ""
        if not self.streams(request, body):
            return web.json_response(self.whole(turn, body))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in self.events(turn, body):
            await response.write(self._frame(event).encode())
        return response

    def _key_in(self, request):
        return request.headers.get(self.key_header, "").removeprefix("Bearer ")

    def _accept(self, request, body):
        if self._key_in(request) != self.key:
            raise INVALID_KEY
        model = request.match_info.get("model") or body.get("model")
        require(model == self.model, f"The model {model} does not exist.", status=404, code="model_not_found")
        try:
            return self.read(body, request.headers)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as problem:
            raise Refused(f"A field is missing or has the wrong type: {problem!r}") from problem

    def _frame(self, event):
        name = f"event: {event['type']}\n" if self.named_events else ""
        data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
        return f"{name}data: {data}\n\n"

    def streams(self, request, body):
        return body.get("stream", False)

    def only(self, fields, known, where=""):
        for name in fields:
            if name not in known:
                raise self.unknown(f"{where}.{name}" if where else name)

    def unknown(self, path):
        return Refused(f"Unknown parameter: '{path}'.", param=path, code="unknown_parameter")

    def error(self, refused):
        kind = "requests" if refused.status == 429 else "invalid_request_error"
        return {"error": {"message": refused.message, "type": kind, "param": refused.param, "code": refused.code}}

    def sign(self, reasoning):
        signature = base64.b64encode(secrets.token_bytes(400)).decode()
        self.issued[signature] = reasoning
        return signature
