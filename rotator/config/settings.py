"""The settings, their types and their defaults."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SecretStr,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from rotator.config.values import (
    AliasSettings,
    Amount,
    BaseUrl,
    Credential,
    Dollars,
    FieldPath,
    Headers,
    Lower,
    Modality,
    Name,
    Seconds,
    Targets,
    Words,
    checked_dataset_name,
    checked_redis_url,
    checked_webhook_url,
    from_json,
    split_list,
    without_route,
)
from rotator.model.price import MICRODOLLARS
from rotator.providers.families import BUILT_IN_ALIASES
from rotator.providers.profiles import canonical

MAX_ALIAS_DEPTH = 16  # the longest chain of aliases that name one another


class Section(BaseModel):
    """A table of rotator.toml. An unknown name is an error, and no error quotes a value."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Limits(Section):
    """Rate limits and budgets. An unset rate limit is inherited from the enclosing section, and 0 means no limit."""

    rpm: Amount | None = None
    tpm: Amount | None = None
    rpd: Amount | None = None
    tpd: Amount | None = None
    # A budget caps the total for its own section, and is not inherited.
    usd_per_day: Dollars | None = None
    usd_per_month: Dollars | None = None

    def declared(self) -> dict[str, int]:
        """Returns the rate limits that are set, by name, including any that are 0."""
        amounts = {"rpm": self.rpm, "tpm": self.tpm, "rpd": self.rpd, "tpd": self.tpd}
        return {name: amount for name, amount in amounts.items() if amount is not None}

    def budgets(self) -> dict[str, int]:
        """Returns the budgets that are set and not 0, by name, in microdollars."""
        amounts = {"usd_per_day": self.usd_per_day, "usd_per_month": self.usd_per_month}
        return {name: max(round(dollars * MICRODOLLARS), 1) for name, dollars in amounts.items() if dollars}


class PriceSettings(Section):
    """A price in dollars per million tokens. A rate that is unset defaults to `input`."""

    input: Dollars
    output: Dollars | None = None
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class ModelSettings(Limits):
    """The settings for those of a provider's models that match a name or a glob."""

    price: Annotated[PriceSettings | None, BeforeValidator(from_json)] = None
    # The next five override both the provider's model list and the bundled table.
    context_window: Amount | None = None
    max_output_tokens: Amount | None = None
    input_modalities: Annotated[list[Annotated[Modality, Lower]], NoDecode, BeforeValidator(split_list)] = []
    supports_tools: bool | None = None
    supports_structured_output: bool | None = None
    embed_batch: Amount | None = None
    prompts: Annotated[dict[str, str], BeforeValidator(from_json)] = {}
    drop_fields: Annotated[list[FieldPath], NoDecode, BeforeValidator(split_list)] = []
    rename_fields: Annotated[dict[FieldPath, FieldPath], BeforeValidator(from_json)] = {}
    set_fields: Annotated[dict[FieldPath, JsonValue], BeforeValidator(from_json)] = {}


class KeySettings(Limits):
    """The settings for one named key."""

    concurrency: Amount | None = None
    group: Name | None = None
    priority: int = 0
    api_base: BaseUrl | None = None
    headers: Headers = {}


class ProviderSettings(ModelSettings):
    """The settings for one provider, which are also the defaults for its models and keys."""

    api_keys: Annotated[list[Credential], NoDecode, BeforeValidator(split_list)] = []
    named_keys: dict[Name, Credential] = {}
    api_base: BaseUrl | None = None
    headers: Headers = {}
    wire: Annotated[Literal["openai", "anthropic", "gemini", "responses", "litellm"], Lower] | None = None
    dialects: Annotated[list[Literal["responses", "messages", "gemini"]], BeforeValidator(split_list), Lower] | None = (
        None
    )
    rotation: Annotated[Literal["balanced", "sequential"], Lower] = "balanced"
    concurrency: int = 0
    group: Name | None = None
    list_models: Words = []
    ignore_models: Words = []
    whitelist_models: Words = []
    litellm: dict[str, SecretStr] = {}
    models: dict[str, ModelSettings] = {}
    keys: dict[Name, KeySettings] = {}


class ClientPolicy(Limits):
    """A client's limits, allowed models and cache group."""

    models: Words = ["*"]
    cache_group: Name | None = None  # clients in one group share cached results; the proxy key is in "default"


class ClientSettings(ClientPolicy):
    """A client key, and what its holder may use."""

    key: Credential


class Settings(BaseSettings):
    """The whole configuration.

    `Settings(...)` holds only what it is given. Use `load_settings()` to read the environment and the files.
    """

    model_config = SettingsConfigDict(
        env_prefix="ROTATOR_",
        env_prefix_target="all",
        validate_by_name=True,
        env_nested_delimiter="__",
        extra="forbid",
        hide_input_in_errors=True,
    )

    version: Annotated[int, Field(ge=1, le=1)] = 1  # of the configuration format
    providers: dict[Annotated[Name, AfterValidator(canonical)], ProviderSettings] = {}
    aliases: dict[str, AliasSettings] = {}
    same_model: list[Targets] = []  # each lists targets that serve one embedding model
    proxy_api_key: Credential | None = None
    admin_key: Credential | None = None
    clients: dict[Name, ClientSettings] = {}

    redis_url: Annotated[SecretStr, AfterValidator(checked_redis_url)] | None = None
    redis_timeout: Seconds = 0.2
    state_dir: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    state_repo: Annotated[str, AfterValidator(checked_dataset_name)] | None = None

    max_wait: Annotated[float, Field(ge=0, le=86400)] = 30
    max_waiting: Amount = 10_000
    set_aside: Seconds = 300
    connect_timeout: Seconds = 10
    first_output_timeout: Seconds = 600
    idle_timeout: Seconds = 300
    keepalive: Seconds = 15
    drain_timeout: Seconds = 25

    hedge: bool = True
    continue_: Annotated[bool, Field(alias="continue")] = True  # Python reserves the plain name
    prompt_caching: bool = True
    reply_cache: Annotated[float, Field(ge=0, le=10**9)] = 0  # seconds
    responses_mb: Annotated[float, Field(ge=0, le=10**6)] | None = None  # unset: 512 on disk, otherwise 32

    max_body_mb: Annotated[float, Field(gt=0, le=4096)] = 64
    max_reply_mb: Annotated[float, Field(gt=0, le=4096)] = 256
    cache_mb: Annotated[float, Field(ge=0, le=10**6)] = 64
    disk_cache_mb: Annotated[float, Field(ge=0, le=10**7)] | None = None  # unset: 1,024, or 0 if cache_mb is 0
    local_models: Words = ["Xenova/all-MiniLM-L6-v2"]
    local_idle: Seconds = 600
    log_format: Annotated[Literal["text", "json", "off"], Lower] = "text"

    history_requests: Annotated[int, Field(ge=0, le=100_000)] = 10_000
    history_days: Annotated[float, Field(gt=0, le=366)] = 30
    webhook_url: Annotated[SecretStr, AfterValidator(checked_webhook_url)] | None = None

    # The loader fills in the next three. Notices are messages for the operator, such as that a variable is unused.
    notices: list[str] = []
    files: list[Path] = []  # the files that were read, highest precedence first
    has_ignored_address: bool = False  # whether a base URL set in the working folder was ignored

    @field_validator("providers")
    @classmethod
    def _strip_routes_from_bases(cls, providers: dict[str, ProviderSettings]) -> dict[str, ProviderSettings]:
        for name, section in providers.items():
            parts: list[ProviderSettings | KeySettings] = [section, *section.keys.values()]
            for part in parts:
                part.api_base = part.api_base and without_route(name, part.api_base)
        return providers

    @field_validator("state_repo")
    @classmethod
    def _check_state_repo(cls, repository: str | None, info: ValidationInfo) -> str | None:
        if repository and (info.data.get("redis_url") or not info.data.get("state_dir")):
            raise ValueError("keeps a copy of the state folder's file, so it needs a state_dir and no REDIS_URL")
        return repository

    @field_validator("aliases")
    @classmethod
    def _check_aliases(cls, aliases: dict[str, AliasSettings]) -> dict[str, AliasSettings]:
        built_in = BUILT_IN_ALIASES.keys() - aliases.keys()
        named = {alias: [one for one in aliases[alias] if "/" not in one and one not in built_in] for alias in aliases}
        for alias, others in named.items():
            if not all(other in aliases for other in others):
                raise ValueError(f"each entry of {alias!r} must be written provider/model, or name another alias")
        depths: dict[str, int] = {}
        try:
            for alias in TopologicalSorter(named).static_order():
                depths[alias] = 1 + max((depths[other] for other in named[alias]), default=0)
        except CycleError as error:
            raise ValueError(f"these form a cycle: {' > '.join(map(repr, reversed(error.args[1])))}") from None
        if max(depths.values(), default=0) > MAX_ALIAS_DEPTH:
            raise ValueError(f"at most {MAX_ALIAS_DEPTH} aliases may name one another in a chain")
        return aliases

    @field_validator("clients")
    @classmethod
    def _check_clients(cls, clients: dict[str, ClientSettings], info: ValidationInfo) -> dict[str, ClientSettings]:
        keys = [client.key for client in clients.values()]
        if len(set(keys)) < len(keys) or {info.data.get("proxy_api_key"), info.data.get("admin_key")} & set(keys):
            raise ValueError("each client's key must differ from the others, and from the proxy and admin keys")
        if {"default", "admin"} & set(clients):
            raise ValueError("the names default and admin are taken")
        return clients

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, **others: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)


SETTING_NAMES = frozenset(field.alias or name for name, field in Settings.model_fields.items())
