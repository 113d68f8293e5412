"""The errors that callers see. Each knows its HTTP status and OpenAI-shaped body."""

from typing import Any


class RotatorError(Exception):
    """Base of every error that the library raises."""

    status = 500
    code = "internal_error"
    content_refused = False  # the provider refused the request's content, for example under its content policy
    # "key" or "client" if the request can never fit that owner's limit on tokens or money. Empty for a limit on bytes.
    too_large_for = ""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        detail: str = "",
        retry_after: float | None = None,
        extra: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status or self.status
        self.code = code or self.code
        self.param = param
        # The provider's own message is kept separately, since it may quote text from another caller's request.
        self.detail = detail
        self.retry_after = retry_after
        self.extra = extra or {}  # further fields of the provider's error, which clients act on

    def __str__(self) -> str:
        return f"{self.message} {self.detail}".strip()

    def body(self) -> dict[str, Any]:
        """Returns the error as a response body in OpenAI's format."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code, **self.extra}}


_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ConfigError(RotatorError):
    """A setting or a file cannot be used."""

    code = "bad_configuration"


class BadRequestError(RotatorError):
    """The request itself is at fault, so sending it again cannot help."""

    status = 400
    code = "invalid_request"


class ModelNotFoundError(BadRequestError):
    """No configured provider or key has the model."""

    status = 404
    code = "model_not_found"


class RateLimitError(RotatorError):
    """No key becomes free in time. `retry_after` is the number of seconds until one does."""

    status = 429
    code = "rate_limit_exceeded"


class NoUsableKeyError(RotatorError):
    """Every key is rejected, out of credit or paused."""

    status = 503
    code = "no_usable_key"


class ProviderError(RotatorError):
    """The provider is down, timed out or sent something unusable."""

    status = 502
    code = "provider_error"


class StreamError(ProviderError):
    """A stream broke after its first output. The status is 400 if the request itself is at fault."""

    code = "stream_interrupted"


def shutting_down() -> RotatorError:
    return RotatorError("The rotator is shutting down or closed.", status=503, code="shutting_down")
