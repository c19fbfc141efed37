"""What the tests of LangGraph and LangChain share: real clients of the loopback server, and a graph of one node."""

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from agentroster import EventFilter


def gpt(server, name="gpt-4.1", key="key", **options):
    return ChatOpenAI(model=name, base_url=server.openai_url, api_key=key, max_retries=0, stream_usage=True, **options)


def claude(server, name="claude-sonnet-4-5", key="key", **options):
    return ChatAnthropic(model=name, base_url=server.anthropic_url, api_key=key, max_retries=0, **options)


def graph_of(node, state=MessagesState, **options):
    return StateGraph(state).add_node("only", node, **options).add_edge(START, "only").compile()


def listen(registry, *kinds):
    """The events of these kinds, as they happen."""
    events = []
    registry.listeners.register("heard", events.append, content=True, filter=EventFilter(kinds=kinds))
    return events


class Refused(Exception):
    pass


async def refuse_models(call, next):
    if call.id.kind == "model":
        raise Refused(call.id)
    return await next(call)
