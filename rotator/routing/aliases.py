"""Aliases: names that stand for targets, for globs that match listed models, and for other aliases."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase

from rotator.config.values import AliasSettings
from rotator.model.caller import Caller
from rotator.providers.facts import model_facts
from rotator.providers.families import BUILT_IN_ALIASES
from rotator.providers.profiles import canonical
from rotator.routing.provider import Provider, Target

CATCH_ALL = "*"


@dataclass(frozen=True)
class Alias:
    """One alias, with those that it names unfolded."""

    name: str
    written: list[str]  # every provider/model, glob and built-in alias that it leads to, in order
    targets: list[Target]  # those of them that name one model, and whose provider is configured
    expands: bool  # what it stands for depends on the providers' lists
    weighted: bool  # it has weights, or leads to an alias that has

    @property
    def is_glob(self) -> bool:
        return is_glob(self.name)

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
        self._written, self._targets = written, dict[str, Target]()
        remote = [provider for provider in providers.values() if provider.wire != "local"]
        self._listed_for = {name: remote for name in BUILT_IN_ALIASES if name not in written}  # by entry
        for alias, entries in written.items():
            for entry in (entry for entry in dict.fromkeys(entries) if "/" in entry):
                prefix, _, model = entry.partition("/")
                if is_glob(prefix):
                    self._listed_for[entry] = [one for one in remote if fnmatchcase(one.name, prefix.lower())]
                elif not (provider := providers.get(canonical(prefix))):
                    notices.append(f"The alias {alias} skips {entry}: {prefix} has no key or base URL.")
                elif is_glob(model):
                    self._listed_for[entry] = [provider]
                else:
                    self._targets[entry] = Target(provider, model)
        self.targets = list(dict.fromkeys(self._targets.values()))
        notices += filter(None, map(_retired_note, self.targets))
        self.by_name = {name: self._unfolded(name) for name in dict.fromkeys([*written, *BUILT_IN_ALIASES])}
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

    def target_of(self, entry: str) -> Target | None:
        return self._targets.get(entry)

    def targets_of(self, entries: list[str]) -> list[Target]:
        return list(dict.fromkeys(self._targets[entry] for entry in entries if entry in self._targets))

    def listed_for(self, entries: list[str]) -> list[Provider]:
        """Returns the providers whose lists the globs and built-in aliases among these entries draw on."""
        return list(dict.fromkeys(provider for entry in entries for provider in self._listed_for.get(entry, ())))

    def drawn(self, alias: Alias, seed: str) -> list[str]:
        """Returns the entries in an order that is drawn by weight. One seed gives one order, on every replica."""

        def by_weight(entries: AliasSettings) -> list[str]:
            if isinstance(entries, list):
                return entries
            return sorted(entries, key=lambda entry: _arrival(seed, entry, entries[entry]))

        return list(self._walk(alias.name, by_weight, set()))

    def _unfolded(self, name: str) -> Alias:
        passed: set[str] = set()
        written = list(dict.fromkeys(self._walk(name, list, passed)))
        weighted = any(isinstance(self._written[alias], dict) for alias in passed)
        expands = any(entry in self._listed_for for entry in written)
        return Alias(name, written, self.targets_of(written), expands, weighted)

    def _walk(self, name: str, arrange: Callable[[AliasSettings], list[str]], passed: set[str]) -> Iterator[str]:
        """An entry with a slash is never an alias, so "openai/gpt-5" = ["openai/gpt-5", "azure/gpt-5"] is no cycle."""
        if name not in self._written:  # it is built in
            yield name
            return
        passed.add(name)
        for entry in arrange(self._written[name]):
            if "/" in entry:
                yield entry
            elif entry not in passed:
                yield from self._walk(entry, arrange, passed)


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def _retired_note(target: Target) -> str | None:
    retires = model_facts(target.provider.table_name, target.model).retires
    if not retires or retires > date.today().isoformat():
        return None
    return f"{target} was retired on {retires}, by litellm's table. Replace it in your aliases."


def _arrival(seed: str, entry: str, weight: float) -> float:
    """Weighted rendezvous hashing: each entry comes first in proportion to its weight, and one of 0 comes last."""
    digest = hashlib.sha256(f"{seed}|{entry}".encode()).digest()
    uniform = (int.from_bytes(digest[:6]) + 1) / 2**48
    return -math.log(uniform) / weight if weight else math.inf
