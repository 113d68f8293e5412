"""Crosses one recorded exchange into another dialect, as the proxy would for a provider that speaks it."""

import json

from rotator.dialects.apis import BY_NAME
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Prompt
from rotator.dialects.sse import Framer
from rotator.dialects.translation import Translation
from rotator.providers.profiles import CUSTOM, PROFILES
from tests.replay.replies import events_in

# For each dialect, the provider that takes the most of it.
HOMES = {"chat": "openrouter", "responses": "openai", "messages": "anthropic", "gemini": "gemini"}


def fitting_for(wire, provider=None):
    provider = provider or HOMES[wire]
    return Fitting(provider, "model", PROFILES.get(provider, CUSTOM).rules)


def cross_request(request, client, wire, fitting=None):
    prompt = BY_NAME[client].read_request(request)
    return Translation(BY_NAME[client], request, prompt, BY_NAME[wire], fitting or fitting_for(wire))


def cross_reply(body, wire, client, translation=None):
    translation = translation or Translation(BY_NAME[client], {}, Prompt(), BY_NAME[wire], fitting_for(wire))
    translator = translation.reply(now=0)
    if events_in(body) is None:
        return json.dumps(translator.whole(json.loads(body)))
    framer = Framer()
    written = translator.feed(framer.feed(body.encode()) + framer.finish()) + translator.finish()
    if translator.error:
        raise translator.error
    return written.decode()
