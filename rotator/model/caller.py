"""Who sent a request, and what they may do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase


@dataclass(frozen=True, slots=True)
class Caller:
    """A client key's policy. A request keeps the one that it began with, whatever a reload does."""

    name: str
    models: tuple[str, ...] | None = None  # globs; None allows every model
    limits: Mapping[str, int] = field(default_factory=dict)  # by their settings' names; money is in microdollars
    cache_group: str | None = None  # callers of one group share cached vectors and replies
    serial: str = ""  # tells apart the clients that the admin API has made under one name

    @property
    def identity(self) -> str:
        """What owns its spending, responses, vectors and learned overrides. A name can be given out again."""
        return f"{self.name}#{self.serial}" if self.serial else self.name

    @property
    def cache_owner(self) -> str:
        """Whose cached vectors and replies it gets. It is part of what they are stored under, so it must not change."""
        return f"group:{self.cache_group}" if self.cache_group else f"client:{self.identity}"

    def may_use(self, model: str) -> bool:
        return self.models is None or any(fnmatchcase(model, glob) for glob in self.models)


# The holder of the proxy key, or the program that uses the library.
DEFAULT_CALLER = Caller("default", cache_group="default")
