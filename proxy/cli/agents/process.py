"""Runs the agent's process: filters its environment, forwards signals to it, and returns its exit status."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Collection, Mapping
from typing import TextIO

from rotator import ConfigError, Settings
from rotator.config.variables import is_known, normalised, provider_of_key

MIN_KEY_LENGTH = 8  # anything shorter could be part of any value by chance
_FROM_THE_TERMINAL = ("SIGINT", "SIGQUIT", "SIGBREAK")  # ignored here, since the terminal sends them to the agent too
_PASSED_ON = ("SIGTERM", "SIGHUP")  # forwarded, since they may have been sent only to this process


def withheld(environment: Mapping[str, str], settings: Settings) -> list[str]:
    """Returns the variables to hide from the agent: the proxy's settings, and any that holds a provider's key."""
    secrets = [
        secret
        for provider in settings.providers.values()
        for key in (*provider.api_keys, *provider.named_keys.values())
        if len(secret := key.get_secret_value()) >= MIN_KEY_LENGTH
    ]

    def is_withheld(name: str, value: str) -> bool:
        provider = provider_of_key(name)
        if provider and (provider in settings.providers or is_known(provider)):
            return True
        return name == "PROXY_API_KEY" or name.startswith("ROTATOR_") or any(secret in value for secret in secrets)

    return [
        name
        for name, value in environment.items()
        if any(is_withheld(*variable) for variable in normalised({name: value}).items())
    ]


def without_web_proxy(environment: Mapping[str, str], host: str) -> dict[str, str]:
    """Returns the NO_PROXY variables that keep the agent's calls to `host` from going through HTTP_PROXY."""
    if not any(name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY") for name in environment):
        return {}
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    return {} if exempt == "*" else dict.fromkeys(("NO_PROXY", "no_proxy"), f"{exempt},{host}" if exempt else host)


async def run_agent(
    command: list[str], variables: Mapping[str, str], unset: Collection[str], stdout: TextIO, stderr: TextIO
) -> int:
    """Runs the agent until it ends. Returns its exit status as a shell would: 128 + N if signal N killed it."""
    environment = {name: value for name, value in os.environ.items() if name not in unset} | dict(variables)
    try:
        agent = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr)  # noqa: ASYNC220
    except OSError as error:
        raise ConfigError(f"Cannot run {command[0]}: {error.strerror}.") from None
    with contextlib.ExitStack() as handlers:
        for name in filter(signal.Signals.__members__.__contains__, _FROM_THE_TERMINAL + _PASSED_ON):
            number = signal.Signals[name]
            handler = signal.SIG_IGN if name in _FROM_THE_TERMINAL else lambda got, frame: agent.send_signal(got)
            handlers.callback(signal.signal, number, signal.signal(number, handler))
        status = await asyncio.to_thread(agent.wait)
    return status if status >= 0 else 128 - status
