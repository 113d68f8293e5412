"""Works out what a request needs of a model, and whether a given model has it."""

from typing import NamedTuple

from rotator.dialects.form import Prompt
from rotator.providers.facts import ModelFacts

# The field of ModelFacts for each thing that a request can use.
_ABILITIES = {"tools": "tools", "image": "images", "audio": "audio", "video": "video", "document": "files"}
MIN_ANSWER = 1024  # tokens of a context that the prompt must leave, unless the request has a lower cap


class Needs(NamedTuple):
    """The abilities and context size that a request needs. A model is assumed to have any that its facts omit."""

    abilities: tuple[str, ...]  # by their names in ModelFacts
    has_schema: bool
    context: int  # tokens

    @classmethod
    def of(cls, prompt: Prompt | None, *, has_tools: bool, tokens: int, cap: int) -> "Needs":
        """Returns a request's needs. `prompt` is None for a request that can only be relayed."""
        used = [*["tools"] * has_tools, *(part.kind for part in (prompt.media() if prompt else ()))]
        has_schema = bool(prompt and prompt.output and prompt.output.schema)
        return cls(
            tuple({_ABILITIES[one]: None for one in used}), has_schema, tokens + min(cap or MIN_ANSWER, MIN_ANSWER)
        )

    def lacking(self, facts: ModelFacts) -> list[str]:
        """Returns the abilities that the request needs and that the model is known to lack."""
        return [name for name in self.abilities if getattr(facts, name) is False]

    def are_met_by(self, facts: ModelFacts) -> bool:
        is_too_short = 0 < facts.context < self.context
        return not (is_too_short or (self.has_schema and facts.schemas is False) or self.lacking(facts))
