"""What the adapter needs of LangGraph and LangChain beyond their public API. After an upgrade, look here first."""

import inspect

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.callbacks import manager
from langchain_core.language_models import BaseChatModel
from langchain_core.utils import function_calling
from langchain_openai import ChatOpenAI
from langgraph._internal import _constants as constants
from langgraph.prebuilt import ToolNode

from agentroster.integrations.langgraph import private


def test_a_graph_hands_its_cache_down_under_this_key():
    assert private.CACHE_KEY == constants.CONFIG_KEY_CACHE


def test_a_task_finds_and_saves_its_answers_under_these_names():
    keys = constants.CONFIG_KEY_CHECKPOINTER, constants.CONFIG_KEY_SCRATCHPAD, constants.CONFIG_KEY_SEND
    assert keys == (private.CHECKPOINTER_KEY, private.SCRATCHPAD_KEY, private.SEND_KEY)
    channels = constants.INTERRUPT, constants.RESUME, constants.NULL_TASK_ID
    assert channels == (private.INTERRUPTS, private.ANSWERS, private.NO_TASK)


def test_a_tool_node_finds_and_runs_its_calls_with_these_methods():
    call = {"type": "tool_call", "name": "a", "args": {}, "id": "1"}
    assert private.calls_in(ToolNode([]), [call]) == [call]
    assert private.RUN_ONE_CALL in inspect.getsource(ToolNode._afunc)
    assert private.REFUSE_UNKNOWN in inspect.getsource(ToolNode._execute_tool_async)


@pytest.mark.parametrize("name", [private.EVENT_STREAM, private.ASYNC_EVENT_STREAM])
def test_these_methods_send_the_request_of_stream_events(name):
    assert [*inspect.signature(getattr(BaseChatModel, name)).parameters][:4] == [
        "self",
        "messages",
        "run_manager",
        "stream",
    ]


def test_get_ls_params_names_the_provider_the_model_and_the_cap():
    assert private.model_params(ChatOpenAI(model="a", api_key="key"), {"max_tokens": 5}) == ("openai", "a", 5)


def test_the_handler_that_streams_messages_never_waits():
    assert private.MessageStreamer.run_inline
    assert not inspect.getmembers(private.MessageStreamer, inspect.iscoroutinefunction)


def test_the_end_of_a_step_is_reported_by_a_shield_around_the_method():
    for method in (
        manager.AsyncCallbackManagerForChainRun.on_chain_end,
        manager.AsyncCallbackManagerForLLMRun.on_llm_end,
    ):
        shielded = method.__wrapped__
        assert "shield" in shielded.__code__.co_names
        assert "ahandle_event" in shielded.__wrapped__.__code__.co_names


def test_an_event_reaches_each_handler_through_this_function():
    assert private.call_handler.__name__ in inspect.getsource(manager.ahandle_event)


def test_chat_openai_converts_an_answer_with_this_method():
    convert = ChatOpenAI._create_chat_result
    assert (convert.__module__, convert.__qualname__) == (private.OPENAI_MODULE, private.OPENAI_CONVERSION)


def test_this_method_opens_the_response_of_anthropics_client():
    assert inspect.iscoroutinefunction(getattr(ChatAnthropic, private.OPEN_RESPONSE))


@pytest.mark.parametrize(
    ("caller", "name"),
    [
        (function_calling.convert_to_openai_tool, private.FORMAT_TOOL),
        (ToolNode._inject_tool_args, private.FIND_INJECTED),
        (BaseChatModel._agenerate_with_cache, private.READ_SIGNATURE),
        (create_agent, "traceable"),
    ],
)
def test_these_functions_are_looked_up_in_their_modules_at_each_use(caller, name):
    assert name in inspect.getsource(caller)
    assert callable(caller.__globals__[name])


def test_a_graph_adds_its_input_to_the_loaded_writes_in_this_method():
    assert "self.checkpoint_pending_writes" in inspect.getsource(getattr(private.GraphLoop, private.TAKE_INPUT))


@pytest.mark.parametrize("name", ["stream", "astream", "_generate_with_cache", "_agenerate_with_cache"])
def test_these_methods_collect_an_answer_in_this_variable(name):
    assert "chunks.append(chunk)" in inspect.getsource(getattr(BaseChatModel, name))
