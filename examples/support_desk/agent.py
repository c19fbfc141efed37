"""A plain Pydantic AI agent. One instance serves every tenant, with that tenant's tools and model."""

from pydantic_ai import Agent

SUPPORT = Agent(
    name="support",
    description="Answers a customer's ticket.",
    instructions="""You answer a customer's ticket, in one or two sentences and only from what your tools tell you.
Look an order up before you act on it. Refund it only if the customer asks for that.
If you have no tool for refunds, escalate the order if you can, and say so.""",
)
