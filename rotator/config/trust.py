"""Decides which settings the working folder's files may set.

The working folder ("the project") may be a stranger's repository. The user's settings are those from the environment,
the configuration folder and `--env-file`. A project may add keys, providers, aliases and limits. It cannot change where
or how the user's keys are sent, nor loosen a limit, budget, price or auth setting of the user's. The loader has already
removed the user's credentials from any provider that `addresses.py` assigns to the project.

Each rule is an allowlist, so a new setting is restricted until somebody lists it here. A name that is not a setting is
let through, and fails validation later.

Forward proxies, certificates and tracing need no rule: they are read from the process's environment, which no file
changes. `files.py` keeps a project's `${NAME}` from reading that environment.
"""

import copy
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from rotator.config import strictness
from rotator.config.addresses import KEYS, has_credentials, is_users_address, parts_of, wire_in
from rotator.config.settings import (
    SETTING_NAMES,
    ClientSettings,
    KeySettings,
    Limits,
    ModelSettings,
    ProviderSettings,
)
from rotator.config.tables import Table, table_at
from rotator.config.variables import Place
from rotator.providers.profiles import CUSTOM, PROFILES
from rotator.providers.spellings import Spellings

LITELLM_CREDENTIALS = "litellm could read this machine's credentials with it, or send them elsewhere"

_BUDGETS = ("usd_per_day", "usd_per_month")
_LIMITS = (*Limits.model_fields, "concurrency")
# For these, a project's value overrides the configuration folder's, but not the environment's or --env-file's.
_TUNING = {"version", "max_wait", "set_aside", "keepalive", "prompt_caching", "local_idle", "log_format"}
_TUNING |= {"hedge", "continue"} | {f"{wait}_timeout" for wait in ("connect", "first_output", "idle", "drain", "redis")}
_PROVIDER_TUNING = {"rotation", "embed_batch", "list_models", "ignore_models", "whitelist_models"}
_PROVIDER_TUNING |= {"context_window", "max_output_tokens", "input_modalities"}
_PROVIDER_TUNING |= {"supports_tools", "supports_structured_output"}
# For these, a project may lower the user's value but not raise it.
_SIZES = {"max_waiting", "max_body_mb", "max_reply_mb", "cache_mb", "disk_cache_mb", "responses_mb"}
# A project may set these if the user has not.
_DEFAULTS = {"reply_cache", "same_model", "local_models", "webhook_url", "history_requests", "history_days"}
_PROVIDER_DEFAULTS = {"prompts", "priority"}
# The litellm options that a project may set, and the form that each value must have. Other options can make litellm
# read a file or a variable and send it as a credential. A region is restricted because it becomes part of a host name.
_LITELLM_OPTIONS = {
    r"aws_region_name|(vertex|watsonx)_(location|region_name)": r"[a-z0-9-]+",
    r"api_version|organization|(vertex|watsonx)_project|(project|space)_id": r"[\w.:-]+",
    r"aws_(access_key_id|secret_access_key|session_token|external_id)": r"(?!oidc/|os\.environ/).+",
    r"aws_(profile|role|session)_name": r"(?!oidc/|os\.environ/).+",
}

_LOOSER = "it could loosen a limit, budget or price of yours"
_OPENS = "it could let in callers that your own settings keep out"
_SET_ALREADY = "you have set it yourself"
_OUTRANKED = ""  # a source with higher precedence has set it, so it is dropped without a notice
_DROP = object()  # marks an entry to leave out; None cannot, since a file can give null as a value

Rule = Callable[[str, Any], str | None]  # given a setting's name and value, returns why it is ignored, or None


class Ignored(NamedTuple):
    """A project setting that was ignored, and why."""

    place: Place
    reason: str


class Guard:
    """Decides which of a project's settings may be merged over the user's."""

    def __init__(self, users: Table, pinned: Collection[Place]) -> None:
        """Takes the user's settings, and the `pinned` places: those set by the environment or `--env-file`."""
        self._users, self._pinned = users, pinned
        self._clients = [table_at(client) for client in table_at(users, "clients").values()]
        self._requires_auth = bool(users.get("proxy_api_key")) or any("key" in client for client in self._clients)
        self.ignored: list[Ignored] = []

    def admit(self, project: Table) -> Table:
        """Returns the part of the project's settings that is allowed, and records the rest in `ignored`."""
        kept: Table = self._filter((), project, SETTING_NAMES, self._general_rule)
        for table, admit in {"providers": self._provider, "clients": self._client, "aliases": self._alias}.items():
            if entries := table_at(kept, table):
                kept[table] = {name: new for name, old in entries.items() if (new := admit(name, old)) is not _DROP}
        return kept

    def _filter(self, place: tuple[str, ...], table: Any, fields: Collection[str], rule: Rule) -> Any:
        """Returns the table without the settings that `rule` rejects, and records those that need a notice."""
        if not isinstance(table, dict):
            return table
        kept, users = {}, table_at(self._users, *place)
        for name, value in table.items():
            reason = rule(name, value) if name in fields else None
            if reason is None:
                kept[name] = value
            elif reason and value != users.get(name):
                self.ignored.append(Ignored((*place, name), reason))
        return kept

    def _unless_pinned(self, *place: str) -> str | None:
        return _OUTRANKED if place in self._pinned else None

    def _general_rule(self, name: str, value: Any) -> str | None:
        is_set = name in self._users
        if name in ("providers", "clients", "aliases"):
            return None
        if name in _TUNING:
            return self._unless_pinned(name)
        if name in _SIZES:
            return _LOOSER if is_set and not strictness.number(value) <= strictness.number(self._users[name]) else None
        if name == "state_repo":
            return "it would use your Hub token, and send your usage to a dataset of its choosing"
        if is_set:
            return _SET_ALREADY
        if name in _DEFAULTS:
            return None
        if name in ("proxy_api_key", "admin_key"):
            return _OPENS if self._requires_auth else None
        # What is left includes redis_url and state_dir. Another store has no record of spending, and may hold clients.
        if self._requires_auth or self._users.get("admin_key"):
            return _OPENS
        providers = table_at(self._users, "providers").values()
        return _LOOSER if _any_limit([*self._clients, *(p for s in providers for p in parts_of(s))], _LIMITS) else None

    def _alias(self, name: str, targets: Any) -> Any:
        users = table_at(self._users, "aliases")
        allowed = [model for client in self._clients for model in strictness.model_patterns(client.get("models", "*"))]
        # A client that may use an alias's name may use all of its targets.
        opens = any(fnmatchcase(name, model) or fnmatchcase(model, name) for model in allowed if model != "*")
        if name not in users and (name == "*" or not opens):
            return targets
        if targets != users.get(name):
            reason = _SET_ALREADY if name in users else "it could open more models to a client of yours"
            self.ignored.append(Ignored(("aliases", name), reason))
        return _DROP

    def _client(self, name: str, section: Any) -> Any:
        users = table_at(self._users, "clients", name)
        if self._requires_auth and not users:
            self.ignored.append(Ignored(("clients", name), _OPENS))
            return _DROP

        def rule(setting: str, value: Any) -> str | None:
            if setting in _LIMITS:
                return None if strictness.is_within(value, [users.get(setting)]) else _LOOSER
            if setting == "models":
                return None if strictness.allows_no_more(value, users.get(setting, "*")) else _LOOSER
            return _OPENS if self._requires_auth or setting in users else None

        return self._filter(("clients", name), section, ClientSettings.model_fields, rule)

    def _provider(self, name: str, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        place, users = ("providers", name), table_at(self._users, "providers", name)
        kept = self._filter(place, section, ProviderSettings.model_fields, partial(self._rule, place, [users]))
        if named := table_at(kept, "named_keys"):
            pinned = self._pinned
            kept["named_keys"] = {key: text for key, text in named.items() if (*place, "named_keys", key) not in pinned}
        if options := table_at(kept, "litellm"):
            kept["litellm"] = self._filter((*place, "litellm"), options, options, _litellm_rule)
        for table, admit in {"models": self._model, "keys": self._key}.items():
            if entries := table_at(kept, table):
                kept[table] = {inner: admit((*place, table, inner), entry) for inner, entry in entries.items()}
        return kept

    def _model(self, place: tuple[str, ...], section: Any) -> Any:
        """Returns the allowed part of a project's section for a model.

        Only one section applies to a model, so a new section starts as a copy of the user's section that it would hide.
        """
        provider, model = table_at(self._users, *place[:2]), place[-1]
        models, profile = table_at(provider, "models"), PROFILES.get(place[1], CUSTOM)
        hidden = Spellings(profile, wire_in(provider) or profile.wire).section_for(model, models)
        users = table_at(models, hidden or "")
        kept = self._filter(place, section, ModelSettings.model_fields, partial(self._rule, place, [users, provider]))
        inherited = {name: copy.deepcopy(value) for name, value in users.items() if name not in _BUDGETS}
        return inherited | kept if isinstance(kept, dict) else kept

    def _key(self, place: tuple[str, ...], section: Any) -> Any:
        layers = [table_at(self._users, *place), table_at(self._users, *place[:2])]
        return self._filter(place, section, KeySettings.model_fields, partial(self._rule, place, layers))

    def _rule(self, place: tuple[str, ...], layers: list[Table], name: str, value: Any) -> str | None:
        """Returns why a setting of a provider, model or key is ignored, or None if it is allowed.

        `layers` are the user's sections that apply to it, the most specific first.
        """
        provider = layers[-1]
        current = next((layer[name] for layer in layers if layer.get(name) is not None), None)
        if name in (*KEYS, "models", "keys"):
            return None
        if name in _LIMITS:
            limits = [layers[0].get(name) if name in _BUDGETS else current]
            if place[2:3] == ("keys",) and name not in _BUDGETS and layers[0].get(name) is None:
                limits += [table_at(model).get(name) for model in table_at(provider, "models").values()]
            return None if strictness.is_within(value, limits) else _LOOSER
        if name == "price":
            return None if self._allows_price(value, current, provider) else _LOOSER
        if name == "group":  # limits are counted by group, so a new group would reset the day's count
            is_grouped = any(part.get("group") for part in parts_of(provider))
            return _LOOSER if is_grouped or _any_limit(parts_of(provider), ("rpd", "tpd")) else None
        if name in _PROVIDER_DEFAULTS:
            return None if current is None else _SET_ALREADY
        if name == "api_base" and is_users_address(place[1], provider, value):
            return None if current is None and not has_credentials(provider) else _OUTRANKED
        if name == "api_base" and (has_credentials(provider) or (*place[:2], name) in self._pinned):
            return f"it would change where your requests and keys for {place[1]} are sent"
        if name in _PROVIDER_TUNING or not has_credentials(provider):
            return self._unless_pinned(*place, name)
        return f"it would change what is sent with your keys for {place[1]}"

    def _allows_price(self, price: Any, current: Any, provider: Table) -> bool:
        """True if the project's price is no lower than the user's or, if the user set none, there is no budget.

        Under a budget, a price that replaced the list price could make calls count as free.
        """
        if current is None:
            return not _any_limit([*parts_of(provider), *(self._clients if provider else ())], _BUDGETS)
        merged = current | price if isinstance(current, dict) and isinstance(price, dict) else price
        # The new price is merged with one in the same section, but replaces one in an enclosing section: check both.
        return strictness.costs_at_least(merged, current) and strictness.costs_at_least(price, current)


def _any_limit(sections: list[Table], names: Collection[str]) -> bool:
    return any(strictness.is_limit(section.get(name)) for section in sections for name in names)


def _litellm_rule(option: str, value: Any) -> str | None:
    for name, form in _LITELLM_OPTIONS.items():
        if re.fullmatch(name, option) and re.fullmatch(form, str(value)):
            return None
    return LITELLM_CREDENTIALS
