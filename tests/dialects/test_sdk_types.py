"""Every stop reason, block type, request field and error code of the installed SDKs has been classified.

When an upgrade of an SDK fails one of these, decide what the new name means and add it to the list that is named.
"""

import json
import typing

import anthropic.types
import anthropic.types.beta
import openai.types.beta
import openai.types.chat
import openai.types.responses
import pytest
import typing_extensions
from google.genai import types as genai

from rotator.dialects import stops
from rotator.dialects.fields import camel_case
from rotator.dialects.reply_reader import UnknownBlockError
from rotator.dialects.tuning import only_tunes
from rotator.errors import BadRequestError
from rotator.failures import rules
from rotator.providers.profiles import PROFILES
from tests.harness import HI
from tests.replay.crossing import cross_reply, cross_request

ANTHROPIC, ANTHROPIC_BETA = anthropic.types, anthropic.types.beta
CHAT, RESPONSES, OPENAI_BETA = openai.types.chat, openai.types.responses, openai.types.beta


def members(*annotations):
    """The classes and literal values that the annotations allow."""
    found = set()
    for annotation in annotations:
        arguments = typing.get_args(annotation)
        if typing.get_origin(annotation) is typing.Annotated:
            arguments = arguments[:1]
        found |= members(*arguments) if arguments else {annotation}
    return found - {type(None)}


def fields(kind):
    if hasattr(kind, "model_fields"):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return typing_extensions.get_type_hints(kind)


def values(name, *kinds):
    allowed = members(*(fields(kind).get(name, type(None)) for kind in members(*kinds)))
    return {value for value in allowed if isinstance(value, str)}


def test_every_stop_reason_is_in_the_table_of_stops():
    reasons = members(ANTHROPIC.StopReason, ANTHROPIC_BETA.BetaStopReason, RESPONSES.ResponseStatus)
    reasons |= members(OPENAI_BETA.BetaResponseStatus) | {reason.value for reason in genai.FinishReason}
    reasons |= values("finish_reason", CHAT.chat_completion.Choice, CHAT.chat_completion_chunk.Choice)
    reasons |= values("reason", RESPONSES.response.IncompleteDetails, OPENAI_BETA.beta_response.IncompleteDetails)
    assert len(reasons) > 40 and {reason.lower() for reason in reasons} - stops.OUTCOMES.keys() == set()


def test_every_error_code_is_in_the_failure_rules():
    codes = values("code", RESPONSES.ResponseError, OPENAI_BETA.BetaResponseError) | members(ANTHROPIC.ErrorType)
    codes |= values("type", ANTHROPIC.BetaError)
    # These say only that the provider failed, which is how an error with no known code is read.
    assert codes - rules.CODES.keys() - rules.CODE_STATUS.keys() == {"server_error", "api_error"}


PARTS = {camel_case(name) for name in fields(genai.Part)}
PARTS_REFUSED = """videoMetadata audioTranscription mediaProcessing speechMetadata documentMetadata spreadsheetMetadata
    audioMetadata imageMetadata"""
AGENT_ITEMS = "multi_agent_call multi_agent_call_output"


@pytest.mark.parametrize(
    ("wire", "kinds", "reply_with", "refused"),
    [
        (
            "messages",
            values("type", ANTHROPIC.ContentBlock, ANTHROPIC_BETA.BetaContentBlock),
            lambda kind: {"content": [{"type": kind}]},
            "container_upload",
        ),
        (
            "responses",
            values("type", RESPONSES.ResponseOutputItem, OPENAI_BETA.BetaResponseOutputItem),
            lambda kind: {"output": [{"type": kind}], "status": "completed"},
            f"""{AGENT_ITEMS} agent_message mcp_approval_request mcp_approval_response apply_patch_call_output
            computer_call_output custom_tool_call_output function_call_output local_shell_call_output""",
        ),
        (
            "gemini",
            PARTS,
            lambda kind: {"candidates": [{"content": {"parts": [{kind: {"mimeType": "image/png"}}]}}]},
            f"{PARTS_REFUSED} fileData functionResponse",
        ),
    ],
    ids=["messages", "responses", "gemini"],
)
def test_every_block_of_a_reply_is_read_unless_it_is_listed_here(wire, kinds, reply_with, refused):
    unread = set()
    for kind in kinds:
        try:
            cross_reply(json.dumps(reply_with(kind)), wire, "chat")
        except UnknownBlockError as error:
            assert kind in str(error)
            unread.add(kind)
    assert unread == set(refused.split())


def refused_as_unknown(names, client, request_with):
    refused = set()
    for name in names:
        try:
            cross_request(request_with(name), client, "gemini" if client == "messages" else "messages")
        except BadRequestError as error:
            if " lack" in str(error) and name in str(error) and error.param != f"{name}.x":
                refused.add(name)
    return refused


@pytest.mark.parametrize(
    ("client", "kinds", "request_with", "refused"),
    [
        (
            "chat",
            values("type", CHAT.ChatCompletionContentPartParam),
            lambda kind: {"messages": [{"role": "user", "content": [{"type": kind}]}]},
            "",
        ),
        (
            "messages",
            values("type", ANTHROPIC.ContentBlockParam, ANTHROPIC_BETA.BetaContentBlockParam),
            lambda kind: {"messages": [{"role": "user", "content": [{"type": kind}]}]},
            "container_upload mcp_tool_listing",
        ),
        (
            "responses",
            values("type", RESPONSES.ResponseInputItemParam, OPENAI_BETA.BetaResponseInputItemParam),
            lambda kind: {"input": [{"type": kind}]},
            f"""{AGENT_ITEMS} apply_patch_call apply_patch_call_output clock_call clock_call_output compaction
            compaction_trigger computer_call computer_call_output configuration_update current_time_reminder
            image_generation_call item_reference local_shell_call local_shell_call_output mcp_approval_request
            mcp_approval_response program program_output reasoning_deadline shell_call shell_call_output
            video_metadata_call video_metadata_call_output video_read_call video_read_call_output""",
        ),
        ("gemini", PARTS, lambda kind: {"contents": [{"parts": [{kind: {"x": 1}}]}]}, PARTS_REFUSED),
    ],
    ids=["chat", "messages", "responses", "gemini"],
)
def test_every_block_of_a_request_is_read_unless_it_is_listed_here(client, kinds, request_with, refused):
    assert kinds and refused_as_unknown(kinds, client, request_with) == set(refused.split())


@pytest.mark.parametrize(
    ("client", "parameters", "refused"),
    [
        ("chat", CHAT.completion_create_params.CompletionCreateParamsBase, "audio function_call moderation"),
        (
            "responses",
            OPENAI_BETA.response_create_params.ResponseCreateParamsBase,
            "access_programs background_options image max_tool_calls moderation multi_agent storage_routing",
        ),
        (
            "messages",
            ANTHROPIC_BETA.message_create_params.MessageCreateParamsBase,
            "billing_policy fallback_credit_token fallbacks",
        ),
    ],
)
def test_every_field_of_a_request_is_read_or_only_tunes_unless_it_is_listed_here(client, parameters, refused):
    headers, by_value = {"betas", "user_profile_id", "workspace_id"}, {"store", "prompt_cache_retention"}
    base = {"input": "hi"} if client == "responses" else {"messages": HI}
    names = fields(parameters).keys() - headers - by_value
    assert refused_as_unknown(names, client, lambda name: base | {name: {"x": 1}}) == set(refused.split())


def test_the_profiles_drop_only_what_tunes():
    dropped = {name for profile in PROFILES.values() for edits in profile.rules.edits.values() for name in edits.drop}
    assert dropped and all(only_tunes(name, True) for name in dropped)
