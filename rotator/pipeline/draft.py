"""Holds the state of one answer that is shared by all the calls that produce it."""

from collections import Counter
from functools import partial

from rotator.dialects import requests, sse
from rotator.dialects.apis import BY_ROUTE, INSPECTORS
from rotator.dialects.fitting import Fitting
from rotator.dialects.relaying import StreamRelayer, Wanted
from rotator.dialects.reply_reader import Flaw
from rotator.dialects.sequel import Sequel
from rotator.dialects.side_effects import has_side_effects
from rotator.dialects.transcript import Transcript
from rotator.dialects.translation import ReplyOptions, ReplyTranslator
from rotator.errors import RotatorError
from rotator.model.request import Request
from rotator.planning.planner import Plan

MAX_REPEATS = {Flaw.EMPTY: 1, Flaw.BROKEN_CALL: 2}  # after this many, the flawed reply is sent as it is

Renderer = ReplyTranslator | StreamRelayer  # turns a provider's events into the caller's


class Draft:
    """Holds what the caller asked for and has received so far, and builds the reader for each call's reply."""

    def __init__(self, request: Request, estimate: int) -> None:
        """`estimate` is the prompt's token count, used if the provider reports none."""
        self.request, self.estimate, self.transcript = request, estimate, Transcript()
        dialect = BY_ROUTE.get(request.route)
        # With several choices, or no dialect, a reply can only be relayed.
        is_single = dialect and dialect.inspector.choices_asked(request.body) == 1
        self.wanted = Wanted(dialect, request) if dialect and is_single else None
        self._rejected: Counter[Flaw] | None = None

    def rejects(self, flaw: Flaw, plan: Plan) -> bool:
        """Returns whether a reply with this flaw is to be asked for again."""
        return (self._rejected or Counter())[flaw] < MAX_REPEATS[flaw] and not has_side_effects(plan.request)

    def note_rejected(self, flaw: Flaw) -> None:
        self._rejected = (self._rejected or Counter()) + Counter([flaw])

    def translator(self, plan: Plan, now: int, options: ReplyOptions) -> ReplyTranslator:
        """Returns a translator for the plan's reply. Without a translation, it rewrites within the same dialect."""
        options = options._replace(estimated_input=self.estimate)
        if plan.translation:
            return plan.translation.reply(now, options)
        assert self.wanted
        return self.wanted.translator(Fitting(plan.target.provider.name, plan.target.model), now, options)

    def renderer(self, plan: Plan, now: int, sequel: Sequel | None) -> Renderer | None:
        """Returns the translator or relayer for a stream's events, or None if they pass through unchanged."""
        streams_arguments = bool(self.request.body.get("tools")) and requests.streams_arguments(self.request)
        if plan.translation or sequel:
            return self.translator(plan, now, ReplyOptions(streams_arguments=streams_arguments, sequel=sequel))
        if not self.wanted:
            return None
        return StreamRelayer(self.wanted, self.transcript, partial(self.translator, plan, now), streams_arguments)

    def error_event(self, error: RotatorError) -> bytes:
        """Returns the events that report the error and end the stream, in the caller's dialect."""
        first, last = self.transcript.first_and_last()
        return INSPECTORS[self.request.route].error_event(error, sse.parse(first), sse.parse(last))
