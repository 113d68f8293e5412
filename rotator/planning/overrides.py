"""Amendments that cured a refusal, kept for a while so that later requests need no second call."""

from collections import OrderedDict
from collections.abc import Iterable

from rotator.clock import Clock
from rotator.dialects.rewrites import Amendment
from rotator.routing.provider import Target

REMEMBERED = 3600  # seconds
MOST_TARGETS = 1024
MOST_PER_TARGET = 64  # pairs of an amendment and a client

Lesson = tuple[str, Amendment]  # and the route that it applies to


class Lessons:
    """A lesson holds for the client that drew the refusal, and for everyone once a second client has drawn it too.

    So no client can have a field dropped from the requests of others. A lesson is not renewed by being used:
    when it lapses, the provider is asked again.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._expiries: OrderedDict[tuple[str, str, str], dict[tuple[Lesson, str], float]] = OrderedDict()

    def recall(self, target: Target, client: str) -> set[Lesson]:
        known = self._expiries.get(_name(target))
        if not known:
            return set()
        now, lessons, seen = self._clock.now(), set(), set()
        for (lesson, teacher), expires in list(known.items()):  # a large request is planned in a thread
            if expires > now:
                if teacher == client or lesson in seen:
                    lessons.add(lesson)
                seen.add(lesson)
        return lessons

    def learn(self, target: Target, client: str, lessons: Iterable[Lesson]) -> None:
        known = self._expiries.pop(_name(target), {})
        for lesson in lessons:
            known.pop((lesson, client), None)
            known[lesson, client] = self._clock.now() + REMEMBERED
        self._expiries[_name(target)] = dict(list(known.items())[-MOST_PER_TARGET:])
        if len(self._expiries) > MOST_TARGETS:
            self._expiries.popitem(last=False)


def _name(target: Target) -> tuple[str, str, str]:
    return target.provider.name, target.provider.base, target.model
