"""The inspector of an app on Redis, as a program to kill and start again. Its arguments are the URL and the port."""

import sys

import anyio

from agentroster import Registry
from agentroster.integrations.redis import RedisLog
from agentroster.web import local

registry = Registry()


@registry.agents.register
async def support(question: str) -> str:
    if question == "Take for ever":
        await anyio.sleep_forever()
    return f"Sorry about {question}"


if __name__ == "__main__":
    url, port = sys.argv[1:]
    with RedisLog(url, lease=2) as log:
        local.serve(registry, int(port), content=True, log=log)
