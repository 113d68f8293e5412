"""Tells which names mean the same model at a provider, such as `GPT-5` and `gpt-5:nitro` at OpenRouter."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import chain

from rotator.providers.profiles import PROFILES, Profile


class Spellings:
    """One provider's rules for spelling a model's name."""

    def __init__(self, profile: Profile, wire: str) -> None:
        optional = (PROFILES["gemini"] if wire == "gemini" else profile).optional_in_names
        self._optional, self._ignores_case = re.compile(optional) if optional else None, profile.ignores_case

    def model_id(self, model: str) -> str:
        """Returns the model's canonical name, which is the same for every spelling that the provider accepts."""
        name = model.lower() if self._ignores_case else model
        return name if self._optional is None else self._optional.sub("", name)

    def matches(self, model: str, glob: str) -> bool:
        return fnmatchcase(model, glob) or fnmatchcase(self.model_id(model), self.model_id(glob))

    def section_for(self, model: str, sections: Collection[str]) -> str | None:
        """Returns the one section that applies to a model: by exact name, then by another spelling, then by glob."""
        if model in sections:
            return model
        same = (name for name in sections if self.model_id(name) == self.model_id(model))
        return next(chain(same, (glob for glob in sections if self.matches(model, glob))), None)
