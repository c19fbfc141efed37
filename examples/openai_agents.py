import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from agents import FunctionTool, Model, ModelResponse, RunConfig, Runner, Usage
from openai import APIError

from agentroster import adapters


class Gated(SimpleNamespace, Model):
    stream_response = None  # a stream's events go straight to `send`, so the runner needs none

    async def get_response(self, **asked):
        prompt, cap = [asked["system_instructions"], asked["input"]], asked["model_settings"].max_tokens
        size = {"prompt": prompt, "tools": [t.params_json_schema for t in asked["tools"]], "max_output_tokens": cap}
        return await self.turn.ask(partial(self.request, asked), asked, APIError, **size)

    async def request(self, asked, call):
        if self.turn.streamed:
            async for event in call.choice.model.stream_response(**asked):
                await self.turn.send(event, event.delta if event.type == "response.output_text.delta" else None)
            answer = ModelResponse(event.response.output, Usage(1, **dict(event.response.usage or {})), None)
        else:
            answer = await call.choice.model.get_response(**asked)
        counts = {"input_tokens": answer.usage.input_tokens, "output_tokens": answer.usage.output_tokens}
        call.report(counts | {"cache_read_tokens": answer.usage.input_tokens_details.cached_tokens}, response=answer)
        return answer


async def run(agent, turn, input):
    if agent.handoffs or agent.mcp_servers or any(type(t) is not FunctionTool or t._is_agent_tool for t in agent.tools):
        raise TypeError("only function tools can be gated: register other agents and MCP servers, and invoke them")

    async def registered(tool, context, arguments):
        return await turn.call_tool(tool.ref, json.loads(arguments or "{}"))

    async def own(tool, context, arguments):
        async def call(checked):
            return await tool.on_invoke_tool(context, json.dumps(checked))

        return await adapters.invoke_native(turn.registry, tool.name, json.loads(arguments or "{}"), call)

    tools = [replace(t, on_invoke_tool=partial(own, t)) for t in agent.tools if adapters.permits(turn.registry, t.name)]
    for name, tool in (await turn.tools()).items():
        tools.append(FunctionTool(name, tool.description or "", tool.schema, partial(registered, tool), False))
    config = RunConfig(model=Gated(turn=turn), tracing_disabled=True, tool_not_found_behavior="return_error_to_model")
    return await Runner.run(agent.clone(tools=tools), input, run_config=config)


def adapt(agent, **options):
    return adapters.agent_source(partial(run, agent), **options)
