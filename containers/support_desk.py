"""The support desk's container. The environment says where its database and its Redis are."""

import os
import secrets

from dependency_injector import providers

from agentroster import AgentModelPolicy, Component, Components, Ref, RegistryContainer, Release, Required
from agentroster.integrations.pydantic_ai import adapt
from examples.support_desk.agent import BRIEF, KIND, SUPPORT
from examples.support_desk.crm import Orders, load_token, sign_in
from examples.support_desk.database import connect, locate, open_ledger, transaction
from examples.support_desk.models import CATALOG, PROVIDER, scripted
from examples.support_desk.samples import prepare
from examples.support_desk.tenants import EVERY_TENANTS_LIMITS, TenantTable
from examples.support_desk.tools import LookupOrder, Refund, SearchFaq


class SupportDesk(RegistryContainer):
    # DI's own providers, as in any app.
    admin_token = providers.Singleton(lambda: os.getenv("DESK_ADMIN_TOKEN") or secrets.token_urlsafe())
    redis_url = providers.Callable(lambda: os.getenv("DESK_REDIS") or None)
    location = providers.ThreadSafeSingleton(locate, providers.Callable(os.getenv, "DESK_DATABASE"))
    database_url = providers.ThreadSafeSingleton(prepare, location)
    engine = providers.ThreadSafeSingleton(connect, database_url)
    tenant_table = providers.Factory(TenantTable, engine)

    tenants = tenant_table.provided.load
    registry_options = providers.Dict(
        catalog=CATALOG,
        approve={"tools": ["refund"]},
        limits=EVERY_TENANTS_LIMITS,
        limit_storage=redis_url,
        ledger=providers.Factory(open_ledger, location),
    )

    credentials = Components(
        crm_key=Required(),
        customer_token=Component(providers.Factory(load_token, Ref("store:crm")), lifetime="user", ttl=300),
    )
    stores = Components(
        transaction=Component(providers.Factory(transaction, engine), lifetime="run"),
        crm=Component(providers.Factory(sign_in, engine, credentials["crm_key"]), lifetime="tenant"),
        orders=Component(providers.Factory(Orders, engine, credentials["customer_token"]), lifetime="user"),
    )
    tools = Components(
        search_faq=providers.Factory(SearchFaq, stores["crm"]),
        lookup_order=providers.Factory(LookupOrder, stores["orders"]),
        refund=providers.Factory(Refund, stores["orders"], stores["transaction"]),
    )
    prompts = Components({"tone@1": BRIEF, "tone@2": KIND, "tone": Release("1", canary="2", percent=20, by="user")})
    models = Components(
        large_stand_in=Component(scripted("large"), provider=PROVIDER, model_id="large"),
        small_stand_in=Component(scripted("small"), provider=PROVIDER, model_id="small"),
    )
    agents = Components(
        support=adapt(
            SUPPORT,
            prompt="tone",
            tools=["*"],
            model_policy=AgentModelPolicy(default_model="large_stand_in", fallback_models=["small_stand_in"]),
        )
    )
