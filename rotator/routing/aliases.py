"""Aliases: names of the user's own, each of which stands for targets and for other aliases."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase

from rotator.config.settings import AliasSettings
from rotator.model.caller import Caller
from rotator.providers.facts import model_facts
from rotator.providers.profiles import canonical
from rotator.routing.provider import Provider, Target

CATCH_ALL = "*"


@dataclass(frozen=True)
class Alias:
    """One alias, with those that it names unfolded."""

    name: str
    written: list[str]  # every provider/model that it leads to, in the order of the configuration
    targets: list[Target]  # those of them whose provider is configured
    weighted: bool  # it has weights, or leads to an alias that has

    @property
    def is_glob(self) -> bool:
        return "*" in self.name or "?" in self.name

    def is_open_to(self, caller: Caller, model: str) -> bool:
        """Whether `model`, which led here, opens all of the targets.

        A caller allowed `*-mini` must not reach `claude-*` by making up a name that fits both. So the caller's
        pattern has to lie within the alias's, or the other way round.
        """
        if caller.models is None or caller.may_use(self.name):
            return caller.may_use(model)
        if self.name == CATCH_ALL:
            return False
        return any(fnmatchcase(model, allowed) and fnmatchcase(allowed, self.name) for allowed in caller.models)


class Aliases:
    """Every alias of one configuration. The settings have seen to it that they form no cycle."""

    def __init__(
        self, written: Mapping[str, AliasSettings], providers: Mapping[str, Provider], notices: list[str]
    ) -> None:
        self._written = written
        self._targets: dict[str, Target] = {}
        for alias, entries in written.items():
            for entry in filter(_is_target, dict.fromkeys(entries)):
                prefix, _, model = entry.partition("/")
                if provider := providers.get(canonical(prefix)):
                    self._targets[entry] = Target(provider, model)
                else:
                    notices.append(f"The alias {alias} skips {entry}: {prefix} has no key or base URL.")
        self.targets = list(dict.fromkeys(self._targets.values()))
        notices += filter(None, map(_retired_note, self.targets))
        self.by_name = {name: self._unfolded(name) for name in written}
        self.catch_all = self.by_name.get(CATCH_ALL)
        globs = [alias for alias in self.by_name.values() if alias.is_glob and alias.name != CATCH_ALL]
        self._globs = sorted(globs, key=lambda alias: -len(alias.name.replace("*", "")))

    def matching(self, model: str, *, names_provider: bool) -> Alias | None:
        """The alias of that name, or else the longest glob that fits. Only one with a slash takes provider/model."""
        if alias := self.by_name.get(model):
            return alias
        for alias in self._globs:
            if fnmatchcase(model, alias.name) and ("/" in alias.name or not names_provider):
                return alias
        return None

    def drawn(self, alias: Alias, seed: str) -> list[Target]:
        """The targets in an order that is drawn by weight. One seed always gives one order, on every replica."""

        def by_weight(entries: AliasSettings) -> list[str]:
            if isinstance(entries, list):
                return entries
            return sorted(entries, key=lambda entry: _arrival(seed, entry, entries[entry]))

        return self._targets_of(list(self._walk(alias.name, by_weight, set())))

    def _unfolded(self, name: str) -> Alias:
        passed: set[str] = set()
        written = list(dict.fromkeys(self._walk(name, list, passed)))
        weighted = any(isinstance(self._written[alias], dict) for alias in passed)
        return Alias(name, written, self._targets_of(written), weighted)

    def _walk(self, name: str, arrange: Callable[[AliasSettings], list[str]], passed: set[str]) -> Iterator[str]:
        passed.add(name)
        for entry in arrange(self._written[name]):
            if _is_target(entry):
                yield entry
            elif entry not in passed:
                yield from self._walk(entry, arrange, passed)

    def _targets_of(self, entries: list[str]) -> list[Target]:
        return list(dict.fromkeys(self._targets[entry] for entry in entries if entry in self._targets))


def _retired_note(target: Target) -> str | None:
    retires = model_facts(target.provider.table_name, target.model).retires
    if not retires or retires > date.today().isoformat():
        return None
    return f"{target} was retired on {retires}, by litellm's table. Replace it in your aliases."


def _is_target(entry: str) -> bool:
    """Even if an alias has the same name: "openai/gpt-5" = ["openai/gpt-5", "azure/gpt-5"] is no cycle."""
    return "/" in entry


def _arrival(seed: str, entry: str, weight: float) -> float:
    """Weighted rendezvous hashing: each entry comes first in proportion to its weight, and one of 0 comes last."""
    digest = hashlib.sha256(f"{seed}|{entry}".encode()).digest()
    uniform = (int.from_bytes(digest[:6]) + 1) / 2**48
    return -math.log(uniform) / weight if weight else math.inf
