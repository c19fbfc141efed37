"""The support desk's container: one database, one agent, and a key and a tool set for each tenant."""

from dependency_injector import providers

from agentroster import Component, Components, RegistryContainer, Required, Tenant
from examples.support_desk.agent import SupportAgent
from examples.support_desk.crm import KEYS, Crm, connect, create_database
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
    agents = Components(support=Component(providers.Factory(SupportAgent), lifetime="app"))

    tenants = providers.Object(
        {
            "acme": Tenant(credentials={"crm_key": KEYS["acme"]}),
            "globex": Tenant(
                credentials={"crm_key": KEYS["globex"]},
                tools={"escalate": providers.Factory(Escalate, stores["crm"], stores["connection"])},
                deny={"tools": ["refund"]},
            ),
        }
    )
