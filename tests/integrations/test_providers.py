"""The loopback server is understood by the providers' own clients, since other tests take its word."""

import anthropic
import openai
import pytest

from tests.integrations.providers import PATIENCE, Reply, Tokens, serving

ASK = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
TOKENS = Tokens(input=100, output=7, cache_read=30, cache_write=20, cache_write_1h=5, searches=2)


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=server.openai_url, api_key="k", max_retries=0) as client:
        yield client.chat.completions


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.anthropic_url, api_key="k", max_retries=0) as client:
        yield client.messages


@pytest.mark.parametrize("streams", [False, True])
def test_openai_reads_tool_calls_and_usage(server, gpt, streams):
    server.script = lambda request: Reply(calls=[("refund", {"order": 7})], usage=TOKENS)
    if streams:
        with gpt.stream(**ASK, stream_options={"include_usage": True}) as stream:
            answer = stream.get_final_completion()
    else:
        answer = gpt.create(**ASK)
    assert answer.choices[0].message.tool_calls[0].function.arguments == '{"order": 7}'
    assert (answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens) == (100, 30)
    assert [(request.key, request.streamed, request.finished) for request in server.requests] == [("k", streams, True)]


@pytest.mark.parametrize("streams", [False, True])
def test_anthropic_reads_tool_calls_and_usage(server, claude, streams):
    server.script = lambda request: Reply(calls=[("refund", {"order": 7})], usage=TOKENS)
    if streams:
        with claude.stream(**ASK, max_tokens=9) as stream:
            answer = stream.get_final_message()
    else:
        answer = claude.create(**ASK, max_tokens=9)
    usage = answer.usage
    assert answer.content[-1].input == {"order": 7}
    assert (usage.input_tokens, usage.output_tokens, usage.cache_creation.ephemeral_1h_input_tokens) == (50, 7, 5)
    assert usage.server_tool_use.web_search_requests == 2


@pytest.mark.parametrize("reply", [Reply(status=503), Reply(then="fail")])
def test_errors_are_raised(server, gpt, claude, reply):
    server.script = lambda request: reply
    with pytest.raises(openai.APIError, match="overloaded"):
        list(gpt.create(**ASK, stream=True))
    with pytest.raises(anthropic.APIError, match="overloaded"):
        list(claude.create(**ASK, max_tokens=9, stream=True))


def test_a_client_that_leaves_is_noticed(server, gpt):
    server.script = lambda request: Reply(then="stall")
    with gpt.create(**ASK, stream=True) as stream:
        next(stream)
    assert server.request().disconnected.wait(PATIENCE)
    assert not server.request().finished
