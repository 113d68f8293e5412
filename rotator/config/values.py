"""Defines the value types of the settings, and how each is parsed and validated."""

import re
from typing import Annotated, Any, Literal

import orjson
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    SecretStr,
    Tag,
)
from pydantic_settings import NoDecode
from yarl import URL

_OWN_HEADERS = ("host", "connection", "content-length", "content-type", "transfer-encoding", "x-rotator-via")
_ROUTE = re.compile(r"/(chat/completions|completions|embeddings|responses|messages)/?$")
_AZURE_TARGET = re.compile(r"/openai/(deployments/[^/]+/)?(chat/completions|completions|embeddings|responses)/?$")


def from_json(value: Any) -> Any:
    """Parses a string as JSON. Any other value is returned unchanged."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        raise ValueError("is not valid JSON") from None


def split_list(value: Any) -> Any:
    """Parses a string as a JSON list, or as words separated by commas, semicolons or white space."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        return list(from_json(value))
    return [word for part in re.split(r"[,;\s]+", value) if (word := part.strip("\"'"))]


def _credential(secret: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", text := secret.get_secret_value().strip()):
        raise ValueError("has a space, a curly quote or another character that no key has")
    return SecretStr(text)


def _http_url(text: str) -> str:
    url = URL(text.strip())
    if url.scheme not in ("http", "https") or not url.host or url.user:
        raise ValueError("must be a URL such as http://localhost:11434/v1, with no user name in it")
    return str(url)


def without_route(provider: str, base: str) -> str:
    """Returns a base URL without a trailing route such as /chat/completions.

    Consoles and examples show the whole URL of a call, and people paste that.
    """
    url = URL(base)
    if provider == "azure" and _AZURE_TARGET.search(url.path):
        # Under /openai/v1 a request's model picks the deployment, and no api-version is needed.
        return str(url.with_path(_AZURE_TARGET.sub("/openai/v1", url.path)))
    if _ROUTE.search(url.path):
        return str(url.with_path(_ROUTE.sub("", url.path), keep_query=True))
    return base


def checked_dataset_name(text: str) -> str:
    """Returns the owner/name of a Hugging Face dataset, given that or its URL."""
    name = text.strip().removeprefix("https://huggingface.co/").removeprefix("datasets/").rstrip("/")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name, re.ASCII):
        raise ValueError("must be a dataset's name, such as owner/rotator-state")
    return name


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name) or name.lower() in _OWN_HEADERS:
        raise ValueError(f"must be a header's name, other than {', '.join(_OWN_HEADERS)}")
    return name.lower()


def _header_value(value: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[ -~]+", text := value.get_secret_value().strip()):
        raise ValueError("must be one line of ASCII")
    return SecretStr(text)


def checked_redis_url(url: SecretStr) -> SecretStr:
    if URL(url.get_secret_value()).scheme not in ("redis", "rediss", "unix"):
        raise ValueError("must start with redis://, rediss:// or unix://")
    return url


def checked_webhook_url(url: SecretStr) -> SecretStr:
    text = url.get_secret_value().strip()
    if text and not re.fullmatch(r"https?://[^\s/?#]+\S*", text, re.IGNORECASE):
        raise ValueError("must be a URL that starts with https:// or http://")
    return SecretStr(text)


def _target(text: str) -> str:
    if not re.fullmatch(r"[^/\s]+/.+", text.strip()):
        raise ValueError("must be written provider/model")
    return text.strip()


def _alias_entry(text: str) -> str:
    return _target(text) if "/" in text else text.strip()


def _alias_form(value: Any) -> str:
    return "weights" if isinstance(value, dict) else "list"


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.@-]{1,64}", text):
        raise ValueError("a name may hold only letters, digits and _ . @ -")
    return text.lower()


def _field_path(text: str) -> str:
    if not re.fullmatch(r"[\w$-]+(\.[\w$-]+){0,7}", text) or text in ("model", "stream"):
        raise ValueError("must name a field other than model and stream, such as top_k or reasoning.summary")
    return text


Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Words = Annotated[list[str], NoDecode, BeforeValidator(split_list)]
Credential = Annotated[SecretStr, AfterValidator(_credential)]
Name = Annotated[str, AfterValidator(_name)]
FieldPath = Annotated[str, AfterValidator(_field_path)]
Amount = Annotated[int, Field(ge=0, le=10**12)]
Dollars = Annotated[float, Field(ge=0, le=10**6)]
BaseUrl = Annotated[str, AfterValidator(_http_url)]
Headers = Annotated[
    dict[Annotated[str, AfterValidator(_header_name)], Annotated[SecretStr, AfterValidator(_header_value)]],
    BeforeValidator(from_json),
]
Modality = Literal["text", "image", "audio", "video", "file"]
Seconds = Annotated[float, Field(gt=0, le=86400)]
Targets = Annotated[list[Annotated[str, AfterValidator(_target)]], BeforeValidator(split_list), Field(min_length=1)]
AliasEntry = Annotated[str, AfterValidator(_alias_entry)]  # provider/model, a glob, or another alias
AliasList = Annotated[list[AliasEntry], BeforeValidator(split_list), Field(min_length=1)]
AliasWeights = Annotated[dict[AliasEntry, Annotated[float, Field(ge=0, le=10**9)]], Field(min_length=1)]
AliasSettings = Annotated[
    Annotated[AliasList, Tag("list")] | Annotated[AliasWeights, Tag("weights")], Discriminator(_alias_form)
]
