"""The adapter replaces private names of Pydantic AI, which would fail silently if nothing called them any more."""

import inspect

import pytest
from pydantic_ai import Agent, direct
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.openai import OpenAIStreamedResponse

from agentroster.integrations.pydantic_ai import private


@pytest.mark.parametrize(
    ("name", "caller"),
    [
        (private.EVENT_ITERATOR, StreamedResponse),
        (private.PREPARE_MODEL, direct.model_request),
        (private.PREPARE_MODEL, direct.model_request_stream),
        (private.RUN_BATCHES, direct.model_request_batch),
        (private.REWRITE_TOOL, Model.customize_request_parameters),
        (private.RESOLVE_LAYERS, Agent._resolve_run_capabilities),
        (private.RUN_SYNC, private.utils.run_in_executor),
    ],
)
def test_pydantic_ai_still_calls_what_the_adapter_replaces(name, caller):
    assert f"{name}(" in inspect.getsource(caller)


def test_fences_are_still_stripped():
    assert private.strip_markdown_fences('```json\n{"a": 1}\n```', allow_partial=True).strip() == '{"a": 1}'


def test_a_capability_is_still_asked_whether_it_prepares_requests():
    assert isinstance(AbstractCapability._has_prepare_model_request, property)


def test_a_stream_of_openais_chat_api_only_adds_to_this_list_and_joins_it():
    source = inspect.getsource(OpenAIStreamedResponse)
    uses = f"self.{private.RAW_TEXT}.append(", f"''.join(self.{private.RAW_TEXT})"
    assert source.count(f"self.{private.RAW_TEXT}") == sum(map(source.count, uses)) > 0
