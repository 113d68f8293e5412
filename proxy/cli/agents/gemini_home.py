"""Builds a home folder for Gemini CLI that mirrors the user's, except that it signs in with an API key.

Only a settings file can choose an API key over a Google login. Gemini CLI skips a system one that root does not own,
and forgets GEMINI_CLI_AUTH_OVERRIDE when it restarts itself, as it does once a folder is trusted.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from proxy.cli.agents.jsonc import read_jsonc
from rotator import ConfigError
from rotator.config.load import state_folder

SETTINGS = ".gemini/settings.json"
# With enforcedType, a project that selects another login gets an error instead of bypassing the proxy.
_BY_KEY = {"selectedType": "gemini-api-key", "enforcedType": "gemini-api-key"}


def mirror_home() -> Path:
    """Creates the mirror, with links to the user's own files, and returns its path.

    The mirror is kept between launches, because it holds the saved chats of a user who has no ~/.gemini.
    """
    mirror, own = state_folder() / "gemini", _own_home()
    with contextlib.suppress(OSError):  # Windows may refuse symlinks; the mirror then has only the settings
        (mirror / ".gemini").mkdir(mode=0o700, parents=True, exist_ok=True)
        for entry in (*own.glob(".agents"), *own.glob(".gemini/*")):
            link = mirror / entry.relative_to(own)
            if entry != own / SETTINGS and not os.path.lexists(link):
                link.symlink_to(entry, entry.is_dir())
    return mirror


def settings_with_key() -> dict[str, Any]:
    """Returns the user's Gemini CLI settings, changed to sign in with an API key."""
    path = _own_home() / SETTINGS
    try:
        settings: dict[str, Any] = read_jsonc(path)
        return settings | {"security": settings.get("security", {}) | {"auth": _BY_KEY}}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} cannot be read as Gemini CLI's settings: {error}") from None


def _own_home() -> Path:
    return Path(os.environ.get("GEMINI_CLI_HOME") or Path.home()).absolute()
