"""The routing table: every path that the proxy answers, and who may call it."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, NamedTuple

from aiohttp import web

from proxy.admin.api import Admin
from proxy.api import gemini, gemini_embeddings
from proxy.api.embeddings import embeddings
from proxy.api.exchange import Exchange
from proxy.api.models import models
from proxy.api.relay import FORM_ROUTES, JSON_ROUTES, relay
from proxy.api.stored_responses import stored_response
from rotator import EmbeddingBatcher

Handler = Callable[[Exchange], Awaitable[web.StreamResponse]]


class Route(NamedTuple):
    """One endpoint. Its name is what the log and the metrics show."""

    name: str
    method: str  # or several, as the Allow header lists them
    access: Literal["open", "caller", "admin"]
    handler: Handler
    asks_model: bool = False  # an admin route that calls a model; it counts as a request with the proxy key


class Routes:
    """Maps paths to routes with a dictionary, which is faster than aiohttp's router.

    A path that ends in a slash matches as a prefix.
    """

    def __init__(self, batcher: EmbeddingBatcher, admin: Admin) -> None:
        api = {f"/{name}": Route(name, "POST", "caller", relay) for name in JSON_ROUTES + FORM_ROUTES} | {
            "/embeddings": Route("embeddings", "POST", "caller", partial(embeddings, batcher)),
            "/responses/": Route("responses/{id}", "GET, POST, DELETE", "caller", stored_response),
            "/models": Route("models", "GET", "caller", models),
            "/models/": Route("models", "GET", "caller", models),
            "/health": Route("health", "GET", "open", admin.health),
        }
        # Anthropic's SDK adds /v1 itself, so a base URL shared with OpenAI's has it twice.
        self._by_path = {root + path: route for path, route in api.items() for root in ("", "/v1", "/v1/v1")} | {
            "/v1beta/models": api["/models"],
            "/v1beta/models/": api["/models/"],
            "/v2/rerank": api["/rerank"],  # the path that Cohere's SDK uses
            "/": Route("dashboard", "GET", "open", admin.page),
            "/static/": Route("dashboard", "GET", "open", admin.page),
            "/metrics": Route("metrics", "GET", "admin", admin.metrics),
            "/admin/playground": Route("chat/completions", "POST", "admin", relay, asks_model=True),
            **{path: Route("admin", ", ".join(ways), "admin", ways.answer) for path, ways in admin.routes().items()},
        }
        actions: dict[str, Handler] = {
            "generateContent": gemini.generate_content,
            "streamGenerateContent": gemini.stream_generate_content,
            "countTokens": gemini.count_tokens,
            "embedContent": partial(gemini_embeddings.embed_content, batcher),
            "batchEmbedContents": partial(gemini_embeddings.batch_embed_contents, batcher),
        }
        self._by_action = {name: Route(name, "POST", "caller", handler) for name, handler in actions.items()}
        self._prefixes = [path for path in self._by_path if path.endswith("/") and path != "/"]

    def find(self, path: str) -> tuple[Route | None, str]:
        """Returns the path's route, if any, and the text after its prefix. For a Gemini action, that is the model."""
        if (route := self._by_path.get(path)) and route.name != "responses/{id}":
            return route, ""
        path = re.sub("//+", "/", path).rstrip("/")
        if route := self._by_path.get(path):
            return route, ""
        for prefix in self._prefixes:
            if path.startswith(prefix):
                route, tail = self._by_path[prefix], path.removeprefix(prefix)
                model, _, action = tail.rpartition(":")
                if route.name == "models" and action in self._by_action:
                    return self._by_action[action], model
                return route, tail
        return None, ""
