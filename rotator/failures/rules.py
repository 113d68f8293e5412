"""Defines the kinds of failure, and the tables of codes, phrases and statuses that identify them.

`classify` tries the codes, then the phrases, then the status, and the first match wins. The result is a first guess,
which attribution.py may overrule once the request has ended.
"""

import re
from enum import Enum, StrEnum, auto
from typing import NamedTuple, TypeVar


class Kind(StrEnum):
    """Why an attempt failed, or why a key cannot be used. The values are stored and shown."""

    RATE = "rate_limit"
    QUOTA = "daily_quota"
    NO_CREDIT = "no_credit"
    BAD_KEY = "bad_key"
    NO_ACCESS = "key_lacks_model"
    NO_MODEL = "unknown_model"
    UNAFFORDABLE = "unaffordable"  # the balance still covers smaller requests
    FOREIGN = "other_account"  # the request refers to something that another account made
    CALLER = "caller_error"
    OVER_TOKEN_LIMIT = "never_fits"
    BATCH_TOO_LARGE = "batch_too_large"
    NO_ROUTE = "no_such_route"
    DOWN = "provider_down"
    UNREACHABLE = "unreachable"
    BLOCKED = "blocked"  # by region, CDN or redirect: the same on every retry
    EMPTY = "bad_reply"
    TIMEOUT = "timeout"
    LOADING = "loading"  # a server has not yet loaded its model
    STALE = "stale_connection"  # a kept connection had been closed by the other side
    FAILING = "failing"  # the key fails requests that other keys answer
    HANGING = "hanging"
    UNPRICED = "unknown_price"  # the model has no known price, so a budget cannot count the call
    UNCOUNTED = "store_unavailable"  # the store is unreachable, so what is left of a budget is unknown
    PAUSED = "paused"
    BUSY = "busy"


class Certainty(Enum):
    """How sure a classification is."""

    GUESS = auto()  # only a status that has many possible causes
    LIKELY = auto()  # a known phrase, or a status that normally means a key fault
    CERTAIN = auto()  # a code with one meaning, or a plain limit


class ClientError(Enum):
    """What a provider clearly found wrong with a request."""

    POLICY = auto()  # its content, so it is sent to no other key or provider
    MALFORMED = auto()  # its structure, which no provider would accept
    UNSUITED = auto()  # it needs something that another model may support: more context, a modality, a field


KEY_FAULTS = frozenset({Kind.RATE, Kind.QUOTA, Kind.NO_CREDIT, Kind.BAD_KEY, Kind.NO_ACCESS, Kind.NO_MODEL})
CALLER_FAULTS = frozenset({Kind.CALLER, Kind.OVER_TOKEN_LIMIT, Kind.BATCH_TOO_LARGE})
PROVIDER_FAULTS = frozenset({Kind.DOWN, Kind.UNREACHABLE, Kind.BLOCKED, Kind.EMPTY, Kind.TIMEOUT})
# A key in one of these states is not worth waiting for.
SET_ASIDE = frozenset(
    {Kind.NO_CREDIT, Kind.BAD_KEY, Kind.NO_ACCESS, Kind.NO_MODEL, Kind.FAILING, Kind.HANGING, Kind.PAUSED}
)
NEVER_ARRIVED = frozenset({Kind.UNREACHABLE, Kind.STALE})
LIMITS = frozenset({Kind.RATE, Kind.QUOTA, Kind.OVER_TOKEN_LIMIT})

T = TypeVar("T")


def _codes(rules: dict[T, str]) -> dict[str, T]:
    return {code: kind for kind, codes in rules.items() for code in codes.split()}


class Phrase(NamedTuple):
    """Words that point to a kind of failure."""

    kind: Kind
    statuses: tuple[int, ...]  # empty means any status
    pattern: re.Pattern[str]


CLIENT_ERROR_CODES = _codes(
    {
        # Rejections of the request's content, followed by rejections of its images.
        ClientError.POLICY: """content_filter content_policy_violation refusal moderated moderation_blocked
            cyber_policy bio_policy misalignment_policy_violation image_content_policy_violation
            responsibleaipolicyviolation data_inspection_failed datainspectionfailed prohibited_content
            sensitive_words_detected sensitivecontentdetected 1301
            invalid_image invalid_image_format invalid_base64_image invalid_image_url invalid_image_mode
            image_too_large image_too_small image_file_too_large image_parse_error unsupported_image_media_type
            empty_image_file failed_to_download_image image_file_not_found""",
        ClientError.MALFORMED: """invalid_type invalid_json missing_required_parameter empty_array
            data_residency_mismatch""",
        ClientError.UNSUITED: """context_length_exceeded exceed_context_size_error input_token_limit_exceeded
            unsupported_parameter unsupported_value unknown_parameter tool_use_failed""",
    }
)

# Wording of a content policy rejection that can only be about the request. Like policy codes, it counts under any
# status.
CONTENT_REFUSED = re.compile(
    r"\b(prompt|content|input|request|message|image|output|response)s? ((was|were|is|has been|have been) )?"
    r"(flagged|(blocked|rejected|refused|filtered) (by|due to|as a result of|for) [\w' ]{0,60}?"
    r"(safety|moderation|content (\w+ )?(polic|filter)|usage polic))"
    r"|\b(prompt|content|input|message|image)s? (may )?violates? [\w' ]{0,30}?(polic|guidelines)"
    r"|content exists risk|contains? inappropriate content",
    re.I,
)

# 1. Error codes that identify the kind by themselves.
CODES = _codes(
    {
        Kind.RATE: "openrouter_in_flight_budget slow_down",
        Kind.NO_CREDIT: """insufficient_quota credit_balance_exhausted organization_usage_limit_exceeded
            organization_spend_limit_exceeded project_spend_limit_exceeded enforced_spend_limit_reached
            billing_error billing_hard_limit_reached billing_not_active blocked_api_access
            authz_insufficient_balance openrouter_key_limit openrouter_guardrail_budget 1113 arrearage""",
        Kind.BAD_KEY: """invalid_api_key api_key_invalid consumer_suspended wrong_api_key account_deactivated
            auth_invalid_api_key organization_restricted service_disabled api_key_service_blocked""",
        Kind.NO_MODEL: "deploymentnotfound input_model_not_found invalid_model model_decommissioned",
        Kind.FOREIGN: "previous_response_not_found invalid_encrypted_content",
        Kind.BATCH_TOO_LARGE: "max_tokens_per_request 3210",
        Kind.CALLER: " ".join(CLIENT_ERROR_CODES),
        Kind.BLOCKED: "unsupported_country_region_territory rotator_loop",
        Kind.DOWN: "server_is_overloaded overloaded_error queue_exceeded provider_unavailable",
    }
)

# Looser wording of a content policy rejection. It counts only in errors that could be the caller's.
POLICY = re.compile(
    r"flagged|content (management |usage )?(polic|filter|moderation)|violat\w+ (\w+ ){0,2}(polic|guidelines)"
    r"|safety (system|polic|filter|check)|prohibited.content|inappropriate content",
    re.I,
)

# The period of a limit, as in "5-hour limit", "per hour" or "limit reached for 5 hours". It does not match a wait.
HOURS = re.compile(
    r"\b(\d{1,3})[ -]?h(?:ou)?r?s? (?:\w+ ){0,2}(?:limit|quota|cap|window)|\bhourly (?:\w+ )?(?:limit|quota)"
    r"|(?:\bper|\bevery|/|(?<!wait )\bfor)[ -]?(?:the )?(?:(\d{1,3})[ -]?)?(?:hour|hr)s?\b",
    re.I,
)

# 2. Phrases.
PHRASES = [
    Phrase(kind, statuses, re.compile(pattern, re.I))
    for kind, statuses, pattern in [
        (Kind.NO_ACCESS, (429,), r"\blimit: 0\b"),
        (Kind.OVER_TOKEN_LIMIT, (413, 429), r"request too large"),
        (Kind.UNAFFORDABLE, (402,), r"can only afford"),
        (
            Kind.NO_CREDIT,
            (),
            r"credit balance is too low|credits are depleted|insufficient (account )?(balance|credits|funds)"
            r"|used all available credits|monthly spending limit|monthly included credits|no remaining credits"
            r"|reached your specified (workspace )?(api )?usage limits|(budget|key) limit exceeded|余额不足",
        ),
        (
            Kind.BAD_KEY,
            (400, 401, 403, 412),
            r"api key not valid|api key (has )?expired|pass a valid api key|(incorrect|invalid) api key"
            r"|reported as leaked|project has been denied access|organization has been (disabled|restricted)"
            r"|(is|has been) suspended|authorization failed|invalid subscription key|api key is (blocked|disabled)",
        ),
        (Kind.BAD_KEY, (403,), r"unauthori[sz]ed|revoked|invalid (key|token)"),
        (Kind.BLOCKED, (400, 403, 451), r"location is not supported|territory not supported|in your (region|country)"),
        (
            Kind.LOADING,
            (500, 503),
            r"loading (the )?model\W*$|model .{0,120}is (currently |still )?(being loaded|loading)",
        ),
        (Kind.DOWN, (429,), r"rate-limited upstream|overloaded|capacity|high demand"),
        (
            Kind.QUOTA,
            (429,),
            r"per[ -]?(day|week|month)|\([RT]PD\)|/ (day|week|month)|(daily|weekly|monthly) (\w+ )?(quota|limit)"
            rf"|{HOURS.pattern}",
        ),
        (Kind.FOREIGN, (400, 404), r"(item|previous response) with id \S+ not found|encrypted content .{0,80}verified"),
        (
            Kind.BATCH_TOO_LARGE,
            (400, 413, 422),
            r"can be in one batch|maximum allowed batch size|split into more batches|too many inputs"
            r"|(texts|inputs?)\W* (must )?(be|have) at most \d+(?! ?\d*( tokens| char))|tokens per request"
            r"|batch size (is too|limit|exceeds)|tokens per submitted batch|array length must be",
        ),
        (Kind.CALLER, (403, 500), r"input validation error|too large to process|context (length|size)"),
        # llama-server says 500 for a request that its model or its chat template cannot take.
        (
            Kind.CALLER,
            (500,),
            r"input is not supported|parse tool call arguments|jinja|roles must alternate|raise_exception",
        ),
        (Kind.CALLER, (400, 403, 422, 451), POLICY.pattern),
        (
            Kind.NO_ACCESS,
            (400, 401, 403, 404),
            r"does not have access to (this |the )?model|not found for account|any provider you have enabled"
            r"|must be verified to use the model|missing scopes",
        ),
        (Kind.CALLER, (404,), r"not supported in the v1|only supported in v1|not a chat model|no endpoints found that"),
        (Kind.NO_MODEL, (400, 422), r"not a valid model|model not exist|(invalid|unknown) model\b|model not found"),
        (Kind.NO_MODEL, (400, 410), r"\bmodel\b.{0,120}(decommissioned|been retired|no longer (supported|available))"),
    ]
]

# 3. Codes that are just names for a status. They give the real status of an error that arrives inside a 200.
CODE_STATUS = {
    code: status
    for status, codes in {
        400: "invalid_request_error invalid_argument invalid_prompt badrequesterror",
        401: "authentication_error unauthenticated",
        403: "permission_error permission_denied",
        404: "not_found_error not_found model_not_found",
        409: "conflict_error memory_path_conflict_error memory_precondition_failed_error",
        413: "request_too_large",
        429: "rate_limit_error rate_limit_exceeded rate_limited resource_exhausted token_quota_exceeded",
        504: "timeout_error deadline_exceeded vector_store_timeout",
    }.items()
    for code in codes.split()
}

# 4. The status. Any other 4xx is the caller's, and any other 5xx the provider's.
STATUSES = {
    401: Kind.BAD_KEY,
    402: Kind.NO_CREDIT,
    403: Kind.NO_ACCESS,
    404: Kind.NO_ROUTE,
    405: Kind.NO_ROUTE,
    407: Kind.BLOCKED,
    408: Kind.TIMEOUT,
    412: Kind.NO_CREDIT,
    413: Kind.BATCH_TOO_LARGE,
    424: Kind.DOWN,
    429: Kind.RATE,
    451: Kind.BLOCKED,
    498: Kind.DOWN,
    501: Kind.NO_ROUTE,
    504: Kind.TIMEOUT,
}

# Statuses that normally mean a key fault, although a single request can also cause them.
KEY_STATUSES = frozenset({401, 402})

# 5. Wording that shows an error to be clearly the request's fault, so that no second key needs to be tried.
UNSUITED = re.compile(
    r"context (length|size|window)|too (long|large)|exceeds the maximum|no endpoints found that|not a chat model"
    r"|(unknown|unrecognized|unsupported|unexpected|no such) (request )?(field|param|argument|name|propert|keyword)"
    r"|extra.(forbidden|inputs)|input validation error|supported in (the )?v1|input is not supported",
    re.I,
)
REQUEST_FIELD = re.compile(
    r"\b(messages?\b[\[.:'\"`]|messages|role|temperature|top_[pk]|max_\w*tokens|tools?|tool_\w+|response_format"
    r"|schema|image\w*|dimensions|prompt|input|parameter|json)\b",
    re.I,
)
MALFORMED = re.compile(
    r"invalid (value|type|json|role)|(is|field) required|missing required|must (not )?be (empty|a list|an? array)"
    r"|is not (one of|of type)|malformed|could not parse",
    re.I,
)

# 6. What a 429 says of its limit.
LIMIT = re.compile(r"limit|too many|quota|exhausted|slow.down|throttl", re.I)
SHORT_WINDOW = re.compile(r"per[ -]?(sec|min)|/ ?(sec|min)|\b[RT]PM\b|#(token|rate)-limit", re.I)
TOKENS = re.compile(r"tokens?(\b|_|per)|TP[MD]\b", re.I)
REQUESTS = re.compile(r"requests? ?(per|/)|\bRP[MD]\b|concurren", re.I)
FIGURES = re.compile(r"limit:? (?P<limit>\d{1,12}),(?: used:? (?P<used>\d{1,12}),)? requested", re.I)
