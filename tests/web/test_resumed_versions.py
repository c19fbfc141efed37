"""A resumed graph's run counts for the versions that it ran on."""

from fastapi.testclient import TestClient
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from agentroster import Registry, Release
from agentroster.integrations.langgraph import adapt
from agentroster.web import Access, create_app


def test_the_canary_is_not_credited_with_a_run_that_resumed_on_the_old_version():
    registry = Registry()
    builder = StateGraph(MessagesState).add_node("wait", lambda state: {}).add_edge(START, "wait")
    flow = adapt(builder.compile(InMemorySaver(), interrupt_before=["wait"]))
    for version in "12":
        registry.graphs.register(f"flow@{version}", flow)
        registry.prompts.register(f"tone@{version}", "Be brief.")
    with TestClient(create_app(registry, lambda request: Access.operator())) as client:
        for version, input in (("1", {"messages": []}), ("2", None)):
            registry.graphs.register("flow", Release(version), replace=input is None)
            registry.prompts.register("tone", Release(version), replace=input is None)
            assert client.post("/graphs/flow/invoke", json={"input": input, "thread_id": "t"}).status_code == 200
        compared = client.get("/usage/versions").json()["items"]
    assert [(each["id"], each["runs"]) for each in compared] == [("graph:flow@1", 2), ("prompt:tone@1", 2)]
