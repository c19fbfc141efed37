"""What limits and approvals add to one call of an async tool, in an open run.

python -m tests.benchmarks.gate
"""

import asyncio

from agentroster import Approval, Registry, Tenant
from agentroster.errors import ApprovalNeeded
from agentroster.limits import Concurrency, Rate
from tests.benchmarks.timing import describe_machine, interleaved, report

TENANTS = {
    "no limits": Tenant(),
    "a rate and an approve list for another tool": Tenant(
        limits=[Rate("1/day", on="tool:other")], approve={"tools": ["other"]}
    ),
    "Concurrency": Tenant(limits=[Concurrency(5)]),
    "Rate, in memory": Tenant(limits=[Rate("1000000/second")]),
    "an approval": Tenant(approve={"tools": ["refund"]}),
}


async def refund(order: int):
    return order


async def calls(registry, tenant, count):
    async with registry.run(tenant=tenant):
        fingerprint = None
        for _ in range(count):
            try:
                await registry.tools.invoke(
                    "refund", {"order": 7}, approval=fingerprint and Approval(fingerprint, by="x")
                )
            except ApprovalNeeded as needed:
                fingerprint = needed.fingerprint


def main():
    describe_machine("limits")
    registry = Registry(TENANTS)
    for name in ("refund", "other"):
        registry.tools.register(name, refund)
    with asyncio.Runner() as runner:
        contenders = {
            tenant: (lambda count, tenant=tenant: runner.run(calls(registry, tenant, count)), 100) for tenant in TENANTS
        }
        report("One call of a tool", interleaved(contenders), "no limits")


if __name__ == "__main__":
    main()
