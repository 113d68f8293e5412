"""Support for Hugging Face Spaces, which lose their files at a restart and keep only their secrets."""

import os
from typing import Any

from proxy.api.exchange import Exchange
from rotator import Settings

FILES_ARE_LOST = "A Space loses its files when it restarts. Only its secrets last."
STATE_IS_LOST = "A Space loses this when it restarts, unless ROTATOR_STATE_REPO is set."


def is_space() -> bool:
    return "SPACE_ID" in os.environ


def forgets_state(settings: Settings) -> bool:
    return is_space() and not (settings.state_repo or settings.redis_url)


def wants_secrets(exchange: Exchange) -> bool:
    """True if the reply should list secrets to paste, and change nothing. The dashboard asks for this on a Space."""
    return is_space() and exchange.http.query.get("lasting") == "true"


def secrets_reply(variables: dict[str, str]) -> dict[str, Any]:
    return {"secrets": variables, "notes": ["Nothing was made. Add these as secrets in the Space's settings."]}
