"""Providers' refusals in their own shapes, cut down to what tells them apart. The meanings are model-labelled."""


def openai(message, code=None, **fields):
    return {"error": {"message": message, "code": code, **fields}}


def google(message, status, *details):
    return {"error": {"message": message, "status": status, "details": list(details)}}


def anthropic(kind, message, **fields):
    return {"type": "error", "error": {"type": kind, "message": message, **fields}}


def relayed(code, message, **metadata):
    return {"error": {"code": code, "message": message, "metadata": metadata}}


def quota(*windows, delay="31s"):
    violations = [{"quotaId": f"GenerateRequestsPer{window}PerProjectPerModel-FreeTier"} for window in windows]
    return google(CHECK_PLAN, "RESOURCE_EXHAUSTED", {"retryDelay": delay}, {"violations": violations})


CHECK_PLAN = "You exceeded your current quota, please check your plan and billing details."
CDN_PAGE = "<!DOCTYPE html><html><head><title>Attention Required! | Cloudflare</title></head></html>"

BY_MEANING = {
    "rate_limit": [
        (429, openai("Rate limit reached on tokens per min (TPM). See /account/billing", "rate_limit_exceeded")),
        (429, openai("Slow down.", "slow_down")),
        (429, openai("Exceeded call rate limit. Please retry after 9 seconds.", "429")),
        (429, quota("Minute")),
        (429, google(CHECK_PLAN, "RESOURCE_EXHAUSTED")),
        (429, anthropic("rate_limit_error", "This would exceed 40,000 input tokens per minute.")),
        (402, relayed(402, "Too much is in flight.", limit_source="openrouter_in_flight_budget")),
        (200, relayed(429, "Rate limit exceeded")),
        (429, {"object": "error", "message": "Rate limit exceeded", "type": "rate_limited", "code": "1300"}),
        (429, openai("Limited.", type="dynamic_token_limited")),
        (429, {"message": "Tokens per minute limit exceeded", "code": "token_quota_exceeded"}),
        (429, {"detail": "You have not yet added your payment method and have reduced rate limits of 3 RPM."}),
        (429, {"detail": "Too many at once", "code": "RATE_CONCURRENCY_LIMIT_EXCEEDED"}),
        (429, {"status": 429, "title": "Too Many Requests"}),
    ],
    "daily_quota": [
        (429, openai("Rate limit reached on requests per day (RPD). Try again in 7m12s.", "rate_limit_exceeded")),
        (429, quota("Day")),
        (429, [quota("Minute", "Day")]),
        (429, relayed(429, "Rate limit exceeded: free-models-per-day")),
        (429, {"message": "Tokens per day limit exceeded", "code": "token_quota_exceeded"}),
        (429, {"message": "You are using a Trial key, which is limited to 1000 API calls / month."}),
    ],
    "no_credit": [
        (429, openai(CHECK_PLAN, "insufficient_quota")),
        (429, openai("No.", "credit_balance_exhausted")),
        (429, openai("No.", "project_spend_limit_exceeded")),
        (200, openai(CHECK_PLAN, type="insufficient_quota")),
        (429, google("Your prepayment credits are depleted.", "RESOURCE_EXHAUSTED")),
        (400, anthropic("invalid_request_error", "Your credit balance is too low.")),
        (400, anthropic("invalid_request_error", "You have reached your specified workspace API usage limits.")),
        (429, anthropic("rate_limit_error", "No.", details={"error_code": "enforced_spend_limit_reached"})),
        (402, anthropic("billing_error", "No.")),
        (402, relayed(402, "No.", limit_source="openrouter_credits")),
        (403, relayed(403, "Key limit exceeded", resets_at="2031-01-02T00:00:00Z")),
        (400, openai("Spend limit.", "blocked_api_access")),
        (402, openai("Insufficient Balance", "invalid_request_error")),
        (412, openai("Account x is suspended, possibly due to reaching the monthly spending limit.")),
        (429, {"code": "Some resource has been exhausted", "error": "Your team has used all available credits."}),
        (403, {"code": "No permission", "error": "Your team has reached its monthly spending limit."}),
        (403, {"detail": "Top up.", "code": "AUTHZ_INSUFFICIENT_BALANCE"}),
        (402, {"error": "You have exceeded your monthly included credits."}),
    ],
    "bad_key": [
        (401, openai("Incorrect API key provided.", "invalid_api_key")),
        (401, {"statusCode": 401, "message": "Access denied due to invalid subscription key."}),
        (400, google("API key expired.", "INVALID_ARGUMENT", {"reason": "API_KEY_INVALID"})),
        (400, [google("Please pass a valid API key", "INVALID_ARGUMENT")]),
        (403, google("Your API key was reported as leaked.", "PERMISSION_DENIED")),
        (403, google("Permission denied.", "PERMISSION_DENIED", {"reason": "CONSUMER_SUSPENDED"})),
        (403, google("Your project has been denied access.", "PERMISSION_DENIED")),
        (401, anthropic("authentication_error", "invalid x-api-key")),
        (400, anthropic("invalid_request_error", "This organization has been disabled.")),
        (401, relayed(401, "User not found.")),
        (400, openai("Restricted.", "organization_restricted")),
        (401, {"message": "Wrong API Key", "code": "wrong_api_key"}),
        (400, {"code": "Client specified an invalid argument", "error": "Incorrect API key provided: xa***bc."}),
        (403, {"status": 403, "title": "Forbidden", "detail": "Authorization failed"}),
        (401, ""),
    ],
    "key_lacks_model": [
        (403, openai("Project `p` does not have access to model `m`", "model_not_found")),
        (429, google(CHECK_PLAN + " Quota exceeded for metric: requests, limit: 0", "RESOURCE_EXHAUSTED")),
        (403, anthropic("permission_error", "Your API key does not have permission to use the resource.")),
        (404, {"status": 404, "title": "Not Found", "detail": "Function 'f': Not found for account 'a'"}),
        (400, {"error": "The requested model is not supported by any provider you have enabled."}),
    ],
    "unknown_model": [
        (404, openai("It does not exist.", "model_not_found")),
        (404, openai("No such deployment.", "DeploymentNotFound")),
        (404, anthropic("not_found_error", "model: claude-x")),
        (404, {"error": "model 'x' not found"}),
        (400, {"detail": "No.", "code": "INPUT_MODEL_NOT_FOUND"}),
    ],
    "never_fits": [
        (429, openai("Request too large for m on tokens per min (TPM).", "rate_limit_exceeded")),
        (413, openai("Limit 6000, Requested 9000.", "rate_limit_exceeded")),
    ],
    "unaffordable": [(402, relayed(402, "You requested up to 9000 tokens, but can only afford 500."))],
    "batch_too_large": [
        (400, openai("Too many.", "max_tokens_per_request")),
        (400, [google("At most 100 requests can be in one batch.", "INVALID_ARGUMENT")]),
        (400, {"object": "error", "message": "Too many tokens overall.", "code": "3210"}),
        (400, {"message": "invalid request: total number of texts must be at most 96"}),
        (422, {"message": "batch size 40 > maximum allowed batch size 32", "type": "Validation"}),
        (413, anthropic("request_too_large", "Request exceeds the maximum size")),
    ],
    "caller_error": [
        (400, openai("Too long.", "context_length_exceeded")),
        (400, openai("Filtered.", "content_filter")),
        (400, google("The input token count (9) exceeds the maximum (8).", "INVALID_ARGUMENT")),
        (400, anthropic("invalid_request_error", "prompt is too long")),
        (403, relayed(403, "Refused.", error_type="content_policy_violation")),
        (403, relayed(403, "Blocked.", patterns=["x"])),
        (403, relayed(403, "Needs moderation.", reasons=["x"])),
        (403, openai("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097.")),
        (422, {"object": "error", "message": {"detail": [{"type": "extra_forbidden"}]}}),
        (500, openai("input is too large to process. increase the physical batch size", 500)),
        (400, openai("Too long.", 400, type="exceed_context_size_error")),
        (400, {"object": "error", "message": "This model's maximum context length is 8", "type": "BadRequestError"}),
    ],
    "provider_down": [
        (503, openai("Busy.", "server_is_overloaded")),
        (502, CDN_PAGE),
        (520, CDN_PAGE),
        (503, google("The model is overloaded.", "UNAVAILABLE")),
        (529, anthropic("overloaded_error", "Overloaded")),
        (200, anthropic("overloaded_error", "Overloaded")),
        (429, relayed(429, "Provider returned error", raw="m is temporarily rate-limited upstream.")),
        (200, relayed(502, "The model is down.")),
        (498, openai("Flex tier capacity exceeded.")),
        (429, {"object": "error", "message": "Service tier capacity exceeded for this model."}),
        (429, {"error": "Model is overloaded", "error_type": "Overloaded"}),
        (424, {"error": "Inference failed", "error_type": "Backend"}),
    ],
    "blocked": [
        (403, openai("Not here.", "unsupported_country_region_territory")),
        (400, google("User location is not supported for the API use.", "FAILED_PRECONDITION")),
        (403, CDN_PAGE),
    ],
    "timeout": [(504, anthropic("timeout_error", "Timed out")), (408, relayed(408, "Timed out"))],
}

SAMPLES = [(meaning, status, body) for meaning, samples in BY_MEANING.items() for status, body in samples]
