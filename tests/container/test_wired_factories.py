"""A component whose factory takes DI's providers through `@inject`."""

import pytest
from dependency_injector import providers
from dependency_injector.wiring import Provide, inject

from agentroster import Component, Components, RegistryContainer


@inject
def make_desk(mailer=Provide["mailer"], region=Provide["config.region"]):
    return Desk(mailer=mailer, region=region)


class Desk:
    @inject
    def __init__(self, mailer=Provide["mailer"], region=Provide["config.region"]):
        self.parts = mailer, region

    @classmethod
    @inject
    def create(cls, mailer=Provide["mailer"], region=Provide["config.region"]):
        return cls(mailer=mailer, region=region)


class App(RegistryContainer):
    config = providers.Configuration(default={"region": "eu"})
    mailer = providers.Singleton(str, "real")
    stores = Components(
        function=Component(providers.Factory(make_desk), lifetime="app"),
        cls=Component(providers.Factory(Desk), lifetime="app"),
        method=Component(providers.Factory(Desk.create), lifetime="app"),
        argument=Component(providers.Factory(lambda desk: desk, providers.Factory(Desk)), lifetime="app"),
    )


@pytest.fixture(params=["wired first", "validated first"])
def app(request):
    app = App()
    if request.param == "validated first":
        assert app.registry().validate() == []
    app.wire(modules=[__name__])
    yield app
    app.unwire()


@pytest.mark.parametrize("name", ["function", "cls", "method", "argument"])
def test_it_follows_their_overrides_and_settings(app, name):
    desk = app.stores[name]
    with app.mailer.override("first fake"):
        assert desk().parts == ("first fake", "eu")
    real = desk()
    assert real.parts == ("real", "eu")
    with app.mailer.override("second fake"):
        assert desk().parts == ("second fake", "eu")
    assert desk() is real
    app.config.region.from_value("us")
    assert desk().parts == ("real", "us")
