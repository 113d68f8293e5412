"""Converts reasoning effort between a named level and a budget of tokens, since providers take one or the other."""

from rotator.dialects.form import Thinking

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MIN_BUDGET = 1024  # Anthropic takes none smaller
_BUDGETS = {"minimal": MIN_BUDGET, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16384}


def budget(thinking: Thinking) -> int:
    """Returns the token budget that the client gave, or else the budget for its effort level."""
    return thinking.budget or _BUDGETS.get(thinking.effort, _BUDGETS["medium"])


def level(thinking: Thinking, taken: frozenset[str]) -> str:
    """Returns the level in `taken` that is nearest to the request, or "" to leave the choice to the model."""
    wanted = thinking.effort
    if not wanted and thinking.budget:
        wanted = next((name for name in ("high", "medium") if thinking.budget >= _BUDGETS[name]), "low")
    if wanted in taken:
        return wanted
    if wanted not in _BUDGETS:
        return ""
    others = [name for name in _BUDGETS if name in taken]
    return min(others, key=lambda name: abs(LEVELS.index(name) - LEVELS.index(wanted)), default="")
