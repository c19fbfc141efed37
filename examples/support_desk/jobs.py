"""The background job: a receipt for each refund. The queue is a table, so a job exists only if its refund commits."""

import logging
import time
from typing import Any
from uuid import uuid4

import anyio
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession

from agentroster import Registry, RunConfig
from examples.support_desk.database import TRANSACTION, jobs, receipts

POLL_SECONDS = 1
RETRY_SECONDS = 60
POSTAGE = "0.001"

logger = logging.getLogger(__name__)


async def queue_receipt(transaction: AsyncSession, config: RunConfig, number: int) -> None:
    await transaction.execute(jobs.insert().values(id=uuid4().hex, run=config.to_json(), number=number, due=0))


async def send_receipt(registry: Registry, job: Any) -> None:
    """Continues the run that queued the job, so it has that tenant and customer, and they get the bill."""
    try:
        async with registry.run(parent=RunConfig.from_json(job.run)) as run:
            transaction = await run.aget(TRANSACTION)
            if await transaction.scalar(jobs.delete().filter_by(id=job.id).returning(jobs.c.id)):
                receipt = {"tenant": run.config.tenant, "customer": run.config.user, "number": job.number}
                await transaction.execute(receipts.insert().values(receipt))  # your app sends a mail
                await run.usage.acharge(POSTAGE)
    except Exception:
        logger.exception("job %s failed, and will be tried again", job.id)


async def work(registry: Registry, engine: AsyncEngine) -> None:
    """Does jobs until it is cancelled. Taking one postpones it, so that it comes back if this worker dies."""
    async with anyio.create_task_group() as group:
        while True:
            take = jobs.update().where(jobs.c.due <= time.time()).values(due=time.time() + RETRY_SECONDS)
            try:
                with anyio.CancelScope(shield=True):  # a query that is cut off would leave its connection open
                    async with engine.begin() as connection:
                        taken = (await connection.execute(take.returning(jobs))).all()
                for job in taken:
                    group.start_soon(send_receipt, registry, job)
            except SQLAlchemyError:
                logger.exception("cannot read the jobs")
            await anyio.sleep(POLL_SECONDS)
