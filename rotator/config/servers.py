"""Validates the name and address of a server added through the admin API. The functions here do blocking I/O."""

import os
import re
from pathlib import Path

from rotator.config.files import read_variables
from rotator.config.load import validate
from rotator.config.sources import SettingsSource, is_toml, read_source
from rotator.config.variables import is_known, normalised
from rotator.errors import ConfigError
from rotator.providers.profiles import PROFILES, canonical

_NAME = re.compile(r"(?!(proxy|rotator|local)$)[a-z][a-z0-9]{0,31}")
_ADDRESS = re.compile(r"[\w.:/%?&=+~\[\]-]{1,2000}", re.ASCII)  # all of these are literal within single quotes
_SETTING = re.compile(r"(?P<provider>\w+?)_(API_(KEY|BASE)|BASE_URL|HEADERS|SET_FIELDS|WIRE)\w*")


def is_self_hosted(name: str) -> bool:
    """True if a provider of this name has no default public address, so that the user must supply one."""
    if name in PROFILES:
        return PROFILES[name].wire == "openai" and not PROFILES[name].base.startswith("https")
    return not is_known(name)


def parse_server(name: object, address: object) -> tuple[str, str]:
    """Returns the canonical provider name and the full base URL. Raises ConfigError if either is invalid."""
    name = canonical(name.strip()) if isinstance(name, str) else ""
    if not _NAME.fullmatch(name):
        raise ConfigError("The name must be up to 32 letters and digits, such as ollama or gpu2, and not be reserved.")
    if not is_self_hosted(name):
        raise ConfigError(f"'{name}' is a provider's name, so its keys would go to this address. Choose another.")
    address = address.strip() if isinstance(address, str) else ""
    if not _ADDRESS.fullmatch(address):
        raise ConfigError("The address must be a URL such as http://localhost:11434/v1, with no user name in it.")
    address = address if "://" in address else f"http://{address}"
    if name not in PROFILES and re.fullmatch(r"\w+://[^/?]+/?", address):
        address = f"{address.rstrip('/')}/v1"
    return name, str(validate({"providers": {name: {"api_base": address}}}).providers[name].api_base)


def require_unused(name: str, files: list[Path]) -> None:
    """Raises ConfigError if any source mentions the provider, even by a key that is unused for lack of an address."""
    present = [path for path in files if os.path.isfile(path)]
    named = {one for path in present if is_toml(path) for one in read_source([path], []).providers()}
    for given in (os.environ, *(read_variables(path, []) for path in present if not is_toml(path))):
        variables = normalised(given)
        named |= SettingsSource(variables=variables).providers()
        named |= {canonical(found["provider"]) for found in map(_SETTING.fullmatch, variables) if found}
    if name in named:
        message = f"The name '{name}' is in use, and a new address is never sent the keys that it has. Choose another."
        raise ConfigError(message, code="name_taken")
