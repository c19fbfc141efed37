"""A plain Pydantic AI agent. One instance serves every tenant, with that tenant's prompt, tools and model."""

from pydantic_ai import Agent, DeferredToolRequests

SUPPORT = Agent(
    name="support",
    description="Answers a customer's ticket.",
    instructions="""You answer a customer's ticket, only from what your tools tell you.
Look an order up before you act on it. Refund it only if the customer asks for that.
If you have no tool for refunds, escalate the order if you can, and say so.""",
    output_type=[str, DeferredToolRequests],  # lets it pause for an approval
    model_settings={"max_tokens": 4000},  # a request holds its worst case against the budget
)

BRIEF = "Answer in one or two sentences."
KIND = "Thank the customer for writing. Then answer in one or two sentences."
