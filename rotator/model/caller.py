"""Who sent a request, and what they may do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase


@dataclass(frozen=True, slots=True)
class Caller:
    """A client's name and policy. A request keeps the Caller that it began with, even across a reload."""

    name: str
    models: tuple[str, ...] | None = None  # globs; None allows every model
    limits: Mapping[str, int] = field(default_factory=dict)  # by setting name; money is in microdollars
    cache_group: str | None = None  # callers of one group share cached vectors and replies
    serial: str = ""  # tells apart the clients that the admin API has made under one name

    @property
    def identity(self) -> str:
        """The id that owns this caller's spending, stored responses, vectors and learned overrides.

        The name alone is not enough, since a later client can be given the same name.
        """
        return f"{self.name}#{self.serial}" if self.serial else self.name

    @property
    def cache_owner(self) -> str:
        """The owner of the cached vectors and replies that this caller gets.

        It is part of their cache keys, so its format must not change.
        """
        return f"group:{self.cache_group}" if self.cache_group else f"client:{self.identity}"

    def may_use(self, model: str) -> bool:
        return self.models is None or any(fnmatchcase(model, glob) for glob in self.models)


# The holder of the proxy key, or the program that uses the library.
DEFAULT_CALLER = Caller("default", cache_group="default")
