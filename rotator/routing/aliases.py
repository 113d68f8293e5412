"""Resolves aliases: names that stand for targets, for globs that match listed models, and for other aliases."""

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
    """One alias, with each alias that it names replaced by that alias's entries."""

    name: str
    written: list[str]  # every provider/model, glob and built-in alias that it leads to, in order
    targets: list[Target]  # those of them that name one model, and whose provider is configured
    expands: bool  # it has a glob or a built-in alias, so its targets depend on the providers' model lists
    weighted: bool  # it has weights, or leads to an alias that has them

    @property
    def is_glob(self) -> bool:
        return is_glob(self.name)

    def is_open_to(self, caller: Caller, model: str) -> bool:
        """Whether the caller may use all of the targets by asking for `model`, a name that matched this alias.

        A caller allowed `*-mini` must not reach the alias `claude-*` by making up a name that fits both. So the
        caller's pattern must lie within the alias's, or the other way round.
        """
        if caller.models is None or caller.may_use(self.name):
            return caller.may_use(model)
        if self.name == CATCH_ALL:
            return False
        return any(fnmatchcase(model, allowed) and fnmatchcase(allowed, self.name) for allowed in caller.models)


class Aliases:
    """All the aliases of one configuration. Validating the settings has already ruled out cycles."""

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
        self.by_name = {name: self._flattened(name) for name in dict.fromkeys([*written, *BUILT_IN_ALIASES])}
        self.catch_all = self.by_name.get(CATCH_ALL)
        globs = [alias for alias in self.by_name.values() if alias.is_glob and alias.name != CATCH_ALL]
        self._globs = sorted(globs, key=lambda alias: -len(alias.name.replace("*", "")))

    def matching(self, model: str, *, names_provider: bool) -> Alias | None:
        """Returns the alias with this exact name, or else the longest glob alias that matches, or None.

        If `names_provider`, the name is a provider/model, which only a glob with a slash can match.
        """
        if alias := self.by_name.get(model):
            return alias
        for alias in self._globs:
            if fnmatchcase(model, alias.name) and ("/" in alias.name or not names_provider):
                return alias
        return None

    def target_of(self, entry: str) -> Target | None:
        """Returns an entry's target, or None if it is a glob or a built-in alias, or its provider is not configured."""
        return self._targets.get(entry)

    def targets_of(self, entries: list[str]) -> list[Target]:
        return list(dict.fromkeys(self._targets[entry] for entry in entries if entry in self._targets))

    def listed_for(self, entries: list[str]) -> list[Provider]:
        """Returns the providers whose model lists are needed to expand the globs and built-in aliases in `entries`."""
        return list(dict.fromkeys(provider for entry in entries for provider in self._listed_for.get(entry, ())))

    def drawn(self, alias: Alias, seed: str) -> list[str]:
        """Returns the alias's entries, shuffled by weight. The same seed gives the same order on every replica."""

        def by_weight(entries: AliasSettings) -> list[str]:
            if isinstance(entries, list):
                return entries
            return sorted(entries, key=lambda entry: _rendezvous_score(seed, entry, entries[entry]))

        return list(self._walk(alias.name, by_weight, set()))

    def _flattened(self, name: str) -> Alias:
        visited: set[str] = set()
        written = list(dict.fromkeys(self._walk(name, list, visited)))
        weighted = any(isinstance(self._written[alias], dict) for alias in visited)
        expands = any(entry in self._listed_for for entry in written)
        return Alias(name, written, self.targets_of(written), expands, weighted)

    def _walk(self, name: str, arrange: Callable[[AliasSettings], list[str]], visited: set[str]) -> Iterator[str]:
        """Yields an alias's entries depth first, in the order that `arrange` gives, and visits each alias once.

        An entry with a slash is never an alias, so "openai/gpt-5" = ["openai/gpt-5", "azure/gpt-5"] is not a cycle.
        """
        if name not in self._written:  # it is built in
            yield name
            return
        visited.add(name)
        for entry in arrange(self._written[name]):
            if "/" in entry:
                yield entry
            elif entry not in visited:
                yield from self._walk(entry, arrange, visited)


def is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def _retired_note(target: Target) -> str | None:
    retires = model_facts(target.provider.table_name, target.model).retires
    if not retires or retires > date.today().isoformat():
        return None
    return f"{target} was retired on {retires}, by litellm's table. Replace it in your aliases."


def _rendezvous_score(seed: str, entry: str, weight: float) -> float:
    """Returns an entry's sort key for weighted rendezvous hashing.

    An entry sorts first with a probability proportional to its weight, and one of weight 0 sorts last.
    """
    digest = hashlib.sha256(f"{seed}|{entry}".encode()).digest()
    uniform = (int.from_bytes(digest[:6]) + 1) / 2**48
    return -math.log(uniform) / weight if weight else math.inf
