from copy import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from agents import FunctionTool, Model, ModelResponse, RunConfig, Runner, Usage
from openai import APIError

from agentroster.integrations.openai import as_tool_output, reporting_to


class Gated(SimpleNamespace, Model):
    stream_response = None  # a stream's events go straight to `send`, so the runner needs none

    async def get_response(self, **asked):
        prompt, cap = [asked["system_instructions"], asked["input"]], asked["model_settings"].max_tokens
        size = {"prompt": prompt, "tools": [(t.name, t.description, t.params_json_schema) for t in asked["tools"]]}
        return await self.turn.ask(partial(self.request, asked), asked, APIError, max_output_tokens=cap, **size)

    async def request(self, asked, call):
        with reporting_to(call):
            if not self.turn.streamed:
                return await call.choice.model.get_response(**asked)
            async for event in call.choice.model.stream_response(**asked):
                await self.turn.send(event, event.delta if event.type == "response.output_text.delta" else None)
        return ModelResponse(event.response.output, Usage(1, **dict(event.response.usage or {})), None)


async def run(agent, turn, input):
    async def call(tool, context, arguments):
        return as_tool_output(await turn.call_tool(tool.ref, arguments))

    if agent.handoffs or agent.mcp_servers or any(type(t) is not FunctionTool or t._is_agent_tool for t in agent.tools):
        raise TypeError("only function tools can be gated: register other agents and MCP servers, and invoke them")
    own = [replace(t, on_invoke_tool=turn.gated(t.name, t.on_invoke_tool)) for t in agent.tools if turn.permits(t.name)]
    agent, offer = copy(agent), (await turn.tools()).items()  # `clone` would validate the whole agent again
    agent.tools = own + [FunctionTool(key, t.description or "", t.schema, partial(call, t), False) for key, t in offer]
    config = RunConfig(model=Gated(turn=turn), tracing_disabled=True, tool_not_found_behavior="return_error_to_model")
    return await Runner.run(agent, input, run_config=config)
