"""A customer's conversation with the agent, and the refunds in it that wait for the tenant's staff."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, TextPart
from sqlalchemy.ext.asyncio import AsyncEngine

from agentroster import Registry, RunConfig
from agentroster.adapters import Decision, Pause, pause_in
from agentroster.integrations.pydantic_ai import Prompt
from examples.support_desk.database import TRANSACTION, approvals, read, turns

WAITING = "I have asked our staff to approve that."
REMEMBERED_TURNS = 20


@dataclass
class Chat:
    """One instance serves everyone: the current run says whose conversation it is."""

    registry: Registry
    engine: AsyncEngine

    async def history(self) -> Sequence[Any]:
        """The conversation's latest turns, the oldest first."""
        latest = turns.select().filter_by(**self._whose()).order_by(turns.c.id.desc()).limit(REMEMBERED_TURNS)
        return (await read(self.engine, latest))[::-1]

    async def ask(self, question: str) -> AsyncIterator[str]:
        """The answer, as it arrives."""
        earlier: list[ModelMessage] = []
        for turn in await self.history():
            earlier += [ModelRequest.user_text_prompt(turn.question), ModelResponse([TextPart(turn.answer)])]
        async with self.registry.agents.stream("support", Prompt(question, message_history=earlier)) as stream:
            async for text in stream.text():
                yield text
        if pause_in(stream.result):
            yield WAITING
        transaction = await self.registry.aget(TRANSACTION)
        new_turn = turns.insert().values(question=question, **self._whose()).returning(turns.c.id)
        await self._record(await transaction.scalar(new_turn), stream.result)

    async def waiting(self) -> list[dict[str, Any]]:
        """The tenant's turns that wait for a decision, with the calls that would be made."""
        query = turns.join(approvals, approvals.c.turn == turns.c.id).select().order_by(turns.c.id)
        rows = await read(self.engine, query.where(approvals.c.tenant == self.registry.config.tenant))
        waiting = []
        for row in rows:
            calls = [(question.tool, question.arguments) for question in Pause.model_validate_json(row.pause).questions]
            waiting.append({"turn": row.id, "customer": row.customer, "question": row.question, "calls": calls})
        return waiting

    async def decide(self, turn: int, decision: Decision) -> str | None:
        """Resumes the customer's run, and returns its answer. It is `None` if no such turn of this tenant waits."""
        this = {"turn": turn, "tenant": self.registry.config.tenant}
        rows = await read(self.engine, approvals.select().filter_by(**this))
        if not rows:
            return None
        async with self.registry.run(parent=RunConfig.from_json(rows[0].run)):
            # The row goes in the refund's transaction. So only one decision counts, and a failure leaves it waiting.
            take = approvals.delete().filter_by(**this, pause=rows[0].pause).returning(approvals.c.turn)
            if await (await self.registry.aget(TRANSACTION)).scalar(take) is None:
                return None
            pause = Pause.model_validate_json(rows[0].pause)
            answers = {question.id: decision for question in pause.questions}
            return await self._record(turn, await self.registry.agents.invoke("support", pause.resume(answers)))

    async def _record(self, turn: int | None, result: Any) -> str:
        transaction, config = await self.registry.aget(TRANSACTION), self.registry.config
        answer: str = result.output
        if pause := pause_in(result):
            answer = WAITING
            waiting = {"turn": turn, "tenant": config.tenant, "run": config.to_json(), "pause": pause.model_dump_json()}
            await transaction.execute(approvals.insert().values(waiting))
        await transaction.execute(turns.update().filter_by(id=turn).values(answer=answer))
        return answer

    def _whose(self) -> dict[str, str | None]:
        config = self.registry.config
        return {"tenant": config.tenant, "customer": config.user, "thread": config.thread_id}
