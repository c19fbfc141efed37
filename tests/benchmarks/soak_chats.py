"""The soak's streamed chats: under a budget, on a released prompt, with a ledger, and with readers who leave early."""

from collections import Counter

import anyio

from agentroster import AgentModelPolicy, Release
from agentroster.adapters import ModelGate
from agentroster.errors import BudgetExceeded
from agentroster.limits import Budget
from tests.ledger.kit import PRICED

TOKENS = 110
"""What each request uses."""
BUDGET = Budget(tokens=20 * TOKENS, per="month", by="user")
FAULTS = ("mixed versions", "lost or extra ledger rows", "budgets passed twice")


class Chats:
    def __init__(self, soak):
        self.soak, self.registry, self.served = soak, soak.registry, Counter()
        registry = soak.registry
        registry.models.register("priced", object(), provider=PRICED.provider, model_id=PRICED.model_id)
        registry.agents.register("chat", self.chat)
        for version in "12":
            registry.prompts.register(f"manner@{version}", version)
        self.release()

    def release(self):
        """Roll out, or roll back."""
        release = Release("1", canary="2", percent=self.soak.random.choice([0, 30, 100]), by="user")
        self.registry.root.prompts.register("manner", release, replace=True)

    async def chat(self, question):
        gate, config = ModelGate(self.registry, AgentModelPolicy(default_model="priced")), self.registry.config
        call = gate.request(await gate.choose(), None, prompt=question, max_output_tokens=100, streamed=True)
        await call.start()
        self.served[config.tenant, config.user] += 1
        call.report({"input_tokens": 10, "output_tokens": 100})
        try:
            for _ in range(3):
                await anyio.sleep(0)
                self.soak.may_fail("providers")
                yield self.registry.stores.get("token"), self.registry.prompts.get("manner")
        except BaseException as error:
            await call.end(error)
            raise
        await call.end()

    async def read_one(self, tenant, version):
        soak, user = self.soak, f"u{self.soak.random.randrange(1000)}" if self.soak.random.random() < 0.5 else "u0"
        try:
            async with self.registry.run(tenant=tenant, user=user) as run:
                manner = run.prompts.get("manner")
                async with run.agents.stream("chat", "Hello") as stream:
                    async for token, its_manner in stream:
                        soak.check(tenant, version, token)
                        soak.count("cross-user reads", token.user != user)
                        soak.count("mixed versions", its_manner != manner)
                        if soak.random.random() < 0.03:
                            soak.count("hang-ups")
                            break
        except BudgetExceeded:
            soak.count("refusals")

    async def audit(self):
        """Compare the ledger with what the provider has served."""
        lines = await self.registry.root.usage.report(by=("tenant", "user"))
        recorded = Counter({(line.tenant, line.user): line.requests for line in lines})
        self.soak.count("ledger rows", recorded.total())
        self.soak.count("lost or extra ledger rows", ((recorded - self.served) + (self.served - recorded)).total())
        self.soak.count("budgets passed twice", sum(n * TOKENS > BUDGET.tokens + TOKENS for n in self.served.values()))
