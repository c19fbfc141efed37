"""The support desk's container: one database, one agent, and a key, a tool set and a plan for each tenant."""

from dependency_injector import providers

from agentroster import (
    AgentModelPolicy,
    Component,
    Components,
    ModelResolverPolicy,
    RegistryContainer,
    Required,
    Tenant,
)
from agentroster.integrations.pydantic_ai import adapt
from examples.support_desk.agent import SUPPORT
from examples.support_desk.crm import KEYS, Crm, connect, create_database
from examples.support_desk.models import CATALOG, PROVIDER, scripted
from examples.support_desk.tools import Escalate, LookupOrder, Refund, SearchFaq


class SupportDesk(RegistryContainer):
    database = providers.Resource(create_database)  # DI's own, as in any app

    credentials = Components(crm_key=Required())
    stores = Components(
        connection=Component(providers.Factory(connect, database), lifetime="run"),
        crm=Component(providers.Factory(Crm, key=credentials["crm_key"], database=database), lifetime="tenant"),
    )
    tools = Components(
        lookup_order=providers.Factory(LookupOrder, stores["crm"], stores["connection"]),
        refund=providers.Factory(Refund, stores["crm"], stores["connection"]),
        search_faq=providers.Factory(SearchFaq, stores["crm"], stores["connection"]),
    )
    models = Components(
        large_stand_in=Component(scripted("large"), provider=PROVIDER, model_id="large"),
        small_stand_in=Component(scripted("small"), provider=PROVIDER, model_id="small"),
    )
    agents = Components(
        support=adapt(
            SUPPORT,
            tools=["*"],
            model_policy=AgentModelPolicy(default_model="large_stand_in", fallback_models=["small_stand_in"]),
        )
    )
    registry_options = providers.Dict(catalog=CATALOG)

    tenants = providers.Object(
        {
            "acme": Tenant(credentials={"crm_key": KEYS["acme"]}),
            "globex": Tenant(
                credentials={"crm_key": KEYS["globex"]},
                tools={"escalate": providers.Factory(Escalate, stores["crm"], stores["connection"])},
                deny={"tools": ["refund"]},
                model_policy=ModelResolverPolicy(denied_models=["large_stand_in"]),
            ),
        }
    )
