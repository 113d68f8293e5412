"""What some usage costs, at the list prices."""

from rotator.model.usage import Usage
from rotator.providers.bundled import prices
from rotator.providers.profiles import PROFILES


def cost_of(target: str, usage: Usage) -> float | None:
    """Dollars, or None if the price of this `provider/model` is unknown. The first call reads a large file."""
    provider, _, model = target.partition("/")
    if provider == "local":
        return 0.0
    spellings = PROFILES[provider].also if provider in PROFILES else ()
    for spelling in (provider, *spellings):
        if price := prices().get(f"{spelling}/{model}"):
            fresh, cached, output = price
            return (usage.input - usage.cached) * fresh + usage.cached * cached + usage.output * output
    return None
