"""Random sequences of operations, checked against a model that has no cache.

The model works out from the layers alone what a lookup must give, as a tree of definitions, and which
scopes that tree is tied to. Equal trees with equal ties must be one object, and nothing else may be.
"""

import itertools
import threading
import time
from dataclasses import dataclass, field, replace

from dependency_injector import providers
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from agentroster import Component, Ref, Registry, Tenant
from agentroster._scopes import expiry
from agentroster.errors import ComponentNotFound, ScopeError

NAMES = "abcd"
TENANTS = ["acme", "globex"]
REFUSED = "a fake that a filter hides"
serials = itertools.count()


@dataclass(eq=False)
class Spec:
    name: str
    lifetime: str  # or "plain"
    needs: list  # (name, "argument" | "inside" | "optional")
    closes: bool = True
    expires: bool = False
    serial: int = field(default_factory=lambda: next(serials))


@st.composite
def specs(draw, name=None):
    name = name or draw(st.sampled_from(NAMES))
    later = NAMES[NAMES.index(name) + 1 :]  # so that there is no cycle
    lifetime = draw(st.sampled_from(["app", "app", "app", "tenant", "user", "thread", "run", "run", "call", "plain"]))
    names = draw(st.lists(st.sampled_from(later), max_size=2, unique=True)) if later and lifetime != "plain" else []
    hows = st.sampled_from(["argument", "argument", "inside", "optional"])
    expires = lifetime not in ("call", "plain") and draw(st.sampled_from([False, False, True]))
    return Spec(name, lifetime, [(needed, draw(hows)) for needed in names], draw(st.booleans()), expires)


own_specs = st.lists(specs(), max_size=1)
users = st.sampled_from(["ada", "ada", "bob", None])
threads = st.sampled_from(["one", "one", "two", None])
denials = st.sampled_from([[], [], [], ["c"], ["d"]])


@dataclass(eq=False)
class Layer:
    specs: dict
    deny: list = field(default_factory=list)


@dataclass(eq=False)
class Place:
    """An open block, and the layers that are in force inside it."""

    block: object
    tenant: tuple | None = None  # its id and layer
    runs: tuple = ()
    overrides: tuple = ()
    user: str | None = None
    thread: str | None = None
    thread_starter: Layer | None = None  # the run that named the thread


@dataclass(eq=False)
class Instance:
    spec: Spec
    parts: dict
    closed: int = 0
    is_expired: bool = False

    def tree(self):
        return self.spec.serial, tuple((name, part and part.tree()) for name, part in sorted(self.parts.items()))

    def everything(self):
        yield self
        for part in filter(None, self.parts.values()):
            yield from part.everything()


class Scopes(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.declared = {}
        self.registry = Registry(tenants=self.declared)
        self.app = Layer({})
        self.tenants = {}
        self.stack = [Place(None)]
        self.opened = []
        self.history = []  # what was built and closed
        self.shared = {}  # what the model says must be one object: the instance that was seen for it
        self.keys = {}  # and the other way round
        self.members = {}  # a token for each user and thread, by its tenant's layer and its ids
        self.expiring = []
        self.now = 0
        expiry.monotonic = lambda: self.now

    # The real thing.

    def source(self, spec):
        if spec.lifetime == "plain":
            return Instance(spec, {})

        def build(**parts):
            for name, how in spec.needs:
                if how == "inside" or (how == "optional" and name in self.registry.stores):
                    parts[name] = self.registry.stores.get(name)
                parts.setdefault(name, None)
            self.history.append(("built", spec.serial))
            instance = Instance(spec, parts)
            self.expiring += [instance] if spec.expires else []
            return instance

        def factory(**parts):
            self.opened.append(instance := build(**parts))
            try:
                yield instance
            finally:
                instance.closed += 1
                self.history.append(("closed", spec.serial))
                instance.outlived = [part for part in list(instance.everything())[1:] if part.closed]

        arguments = {name: Ref(f"store:{name}") for name, how in spec.needs if how == "argument"}
        source = providers.Factory(factory if spec.closes else build, **arguments)
        return Component(source, lifetime=spec.lifetime, ttl=60 if spec.expires else None)

    def options(self, own, deny):
        return {"stores": {spec.name: self.source(spec) for spec in own}, "deny": {"stores": deny} if deny else None}

    # The model.

    def find(self, name):
        """The definition, and the layers that had a say."""
        place, found, say, hidden = self.stack[-1], None, set(), None
        for layer in (self.app, *(place.tenant[1:] if place.tenant else ()), *place.runs):
            if name in layer.deny and not hidden:
                say |= {layer} if found else set()
                found, hidden = None, layer
            if name in layer.specs:
                found, hidden = layer.specs[name], None
                say.add(layer)
        for override in reversed(place.overrides):
            if name in override.specs:
                return (None, say | {hidden}, REFUSED) if hidden else (override.specs[name], say | {override}, found)
        return found, say, found

    def refuse_without_a_user_or_thread(self, spec):
        """This comes before any other error of the arguments."""
        place = self.stack[-1]
        if (spec.lifetime, None) in (("user", place.user), ("thread", place.thread)):
            raise ScopeError
        for found in (self.find(name)[0] for name, how in spec.needs if how == "argument"):
            if found and (found.lifetime != "tenant" or place.tenant):
                self.refuse_without_a_user_or_thread(found)

    def expect(self, spec):
        """The tree, and the key under which the instance is shared."""
        place = self.stack[-1]
        ties = set()
        self.refuse_without_a_user_or_thread(spec)
        if spec.lifetime == "tenant":
            if not place.tenant:
                raise ScopeError
            ties.add(place.tenant[1])
        if spec.lifetime == "run":
            ties.add(place.runs[0])
        if spec.lifetime in ("user", "thread"):
            member = place.tenant and place.tenant[1], place.user, place.thread if spec.lifetime == "thread" else None
            ties.add(self.members.setdefault(member, Layer({}, [spec.lifetime])))
        if spec.expires:
            ties.add(("until", self.now + 60))
        parts = {}
        for name, how in sorted(spec.needs, key=lambda need: need[1] != "argument"):
            found, say, real = self.find(name)
            if found is None and how != "optional":
                raise ComponentNotFound
            parts[name], more = self.expect(found) if found else (None, set())
            ties |= say | more | {(name, real)}
        on_a_thread = any(isinstance(tie, Layer) and tie.deny == ["thread"] for tie in ties)
        if on_a_thread and not ties.isdisjoint(place.runs):
            ties.add(place.thread_starter)
        return (spec.serial, tuple(sorted(parts.items()))), ties

    # The operations.

    @initialize(app=st.tuples(*map(specs, NAMES)), own=own_specs, deny=denials)
    def start(self, app, own, deny):
        for spec in app:
            self.register(spec)
        self.change_tenant("acme", own, deny)
        self.change_tenant("globex", [], [])
        self.open_run("acme", [], [], "ada", "one")

    @rule(spec=specs())
    def register(self, spec):
        self.registry.root.stores.register(spec.name, self.source(spec), replace=spec.name in self.app.specs)
        self.app.specs[spec.name] = spec
        self.forget(spec.name)

    @rule(name=st.sampled_from(NAMES[2:]))
    def remove(self, name):
        if self.app.specs.pop(name, None):
            self.registry.root.stores.remove(name)
            self.forget(name)

    def forget(self, name):
        """What was built while the name was absent may go, although the name may be absent again later."""
        absent = {(name, None), (name, REFUSED)}
        self.shared = {key: instance for key, instance in self.shared.items() if absent.isdisjoint(key[1])}

    @precondition(lambda self: self.stack[-1].runs)
    @rule(spec=specs())
    def register_in_the_run(self, spec):
        run = next(place for place in reversed(self.stack) if hasattr(place, "run"))
        run.run.stores.register(spec.name, self.source(spec), replace=True)
        run.runs[-1].specs[spec.name] = spec

    @rule(id=st.sampled_from(TENANTS), own=own_specs, deny=denials)
    def change_tenant(self, id, own, deny):
        self.declared[id] = Tenant(**self.options(own, deny))
        self.tenants[id] = Layer({spec.name: spec for spec in own}, deny)
        self.registry.tenants.invalidate(id)

    @precondition(lambda self: len(self.stack) < 6)
    @rule(
        tenant=st.sampled_from([*TENANTS, "child", "child", "nobody"]),
        own=own_specs,
        deny=denials,
        user=users,
        thread=threads,
    )
    def open_run(self, tenant, own, deny, user=None, thread=None):
        here, layer = self.stack[-1], Layer({spec.name: spec for spec in own}, deny)
        if tenant == "child":
            block = self.registry.run(thread_id=thread, **self.options(own, deny))
            place = Place(block, here.tenant, (*here.runs, layer), user=here.user, thread=thread or here.thread)
            place.thread_starter = here.thread_starter if place.thread == here.thread else layer
        else:
            named = {} if tenant == "nobody" else {"tenant": tenant}
            block = self.registry.run(parent=None, user=user, thread_id=thread, **named, **self.options(own, deny))
            place = Place(block, (tenant, self.tenants[tenant]) if named else None, (layer,))
            place.user, place.thread, place.thread_starter = user, thread, layer
        place.overrides, place.run = here.overrides, place.block.__enter__()
        self.stack.append(place)

    @rule(
        tenant=st.sampled_from(TENANTS),
        order=st.permutations(NAMES),
        in_a_child=st.booleans(),
        user=users,
        thread=threads,
    )
    def serve_requests(self, tenant, order, in_a_child, user, thread):
        """Runs in a row. A table that has served before must build the same things as a new one, in the same order."""
        histories = []
        for is_cold in (True, True, False, False):  # the first also builds what is shared
            if is_cold:
                with self.registry.override(everywhere=True):
                    pass
            self.settle()
            self.history = []
            self.open_run(tenant, [], [], user, thread)
            if in_a_child:
                self.open_run("child", [], [])
            self.check(order)
            if in_a_child:
                self.close()
            self.close()
            histories.append(self.history)
        assert all(history == histories[1] for history in histories[2:])

    @precondition(lambda self: len(self.stack) < 6)
    @rule(spec=specs())
    def open_override(self, spec):
        here = self.stack[-1]
        block = self.registry.override(stores={spec.name: self.source(spec)}, create=True)
        block.__enter__()
        self.stack.append(replace(here, block=block, overrides=(*here.overrides, Layer({spec.name: spec}))))

    @rule(user=st.sampled_from(["ada", "bob"]), thread=threads)
    def invalidate_and_come_back(self, user, thread):
        self.close_all()
        self.registry.tenants.invalidate("acme", user=user, thread_id=thread)
        for tenant, its_user, its_thread in list(self.members):
            if (tenant, its_user) == (self.tenants["acme"], user) and thread in (None, its_thread):
                del self.members[tenant, its_user, its_thread]
        self.open_run("acme", [], [], user, thread or "one")

    @rule(tenant=st.sampled_from(TENANTS), user=users, thread=threads)
    def come_back_later(self, tenant, user, thread):
        self.close_all()
        self.now += 60
        for instance in self.expiring:
            instance.is_expired = True
        self.open_run(tenant, [], [], user, thread)

    def close_all(self):
        while len(self.stack) > 1:
            self.close()

    @precondition(lambda self: len(self.stack) > 1)
    @rule()
    def close(self):
        self.stack.pop().block.__exit__(None, None, None)

    @precondition(lambda self: self.stack[-1].runs)
    @invariant()
    def get(self):
        self.check(NAMES)

    def check(self, names):
        for name in names:
            try:
                spec, _, _ = self.find(name)
                expected = self.expect(spec) if spec else ComponentNotFound
            except (ComponentNotFound, ScopeError) as error:
                expected = type(error)
            try:
                instance = self.registry.stores.get(name)
            except (ComponentNotFound, ScopeError) as error:
                assert type(error) is expected
                continue
            assert instance.tree() == expected[0]
            assert not any(part.closed or part.is_expired for part in instance.everything())
            if spec.lifetime == "call":
                assert instance not in self.keys
                self.keys[instance] = None
            elif spec.lifetime != "plain":
                key = (expected[0], frozenset(expected[1] - {self.app}))
                assert self.shared.setdefault(key, instance) is instance, "an untouched instance was built again"
                ties = {tie for tie in key[1] if isinstance(tie, Layer)}
                assert ties <= self.keys.setdefault(instance, ties), "an instance crossed into another scope"

    def settle(self):
        for thread in threading.enumerate():
            if thread.name == "agentroster-teardown":
                thread.join()

    def teardown(self):
        expiry.monotonic = time.monotonic
        self.close_all()
        self.registry.close()
        assert [instance.closed for instance in self.opened] == [1] * len(self.opened)
        assert not any(instance.outlived for instance in self.opened), "a dependency closed before its dependent"


TestScopes = Scopes.TestCase
TestScopes.settings = settings(
    max_examples=150, stateful_step_count=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)
