"""The one way to build an instance: two small functions for each node, written from one template.

`enter` gives the node a build of its own, which is where the context points while factories run. `build` claims the
node, gets its arguments, calls its factory and caches the result. Everything rare is left to the build's methods.
A run's instances are made in the build of whatever needs them, so a plain request has one build in all.

For `Factory(Users, Ref("store:session"))` with the lifetime "run", `build` is in essence:

    if home.claims.setdefault(node, build) is not build: ...  # someone has built it, or is building it
    a0 = home.cache.get(node0, NOTHING)
    if a0 is NOTHING:
        a0 = build0(build, None)
    home.cache[node] = target(a0)

The async form is the same text with `async` and `await`. Only generated names go into the source, never a user's
text, so nodes of the same shape share one compiled template.
"""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from agentroster._graph.nodes import Node
from agentroster._names.layers import THREAD, USER
from agentroster._names.recipes import Argument, Computed, Given
from agentroster._values.signatures import is_plain_class

_ENTER = """
{def} enter(scope, parent, config_scope):{check}
{find_home}{go_apart}
    build = Build()
    build.top = node
    build.scope = scope
    build.home = home
    build.parent = parent
    build.thread = get_ident()
    build.node = build.noted = build.latch = None
    build.token = token = set_current(build)
    if parent is not None:
        parent.asked_for(build)
    try:
        value = {await}build_node(build, config_scope)
    finally:
        build.node = None
        if {must_finish}:
            build.finish()
        if {is_current}:
            reset_current(token)
    if home.closed:
        raise ended_meanwhile(home, node)
    return value
"""

_BUILD = """
{def} build_node(build, config_scope):
    mark = build.noted
    home = build.home{claim}
    try:
{steps}
        build.node = None
        if {must_keep}:
            build.keep(node, value, mark)
            return value
    except BaseException as error:
        {drive}(build.fail(node, mark, error, {blocking}))
        raise{store}
    return value
"""

_FIND_SHARED = "    home = home_at(scope, {level})"

_FIND_RUN = """\
    home = scope
    while home.level != {level}:
        home = home.parent"""

# A scope that sees more than the home does must not show that to the tasks of every instance in the build.
_GO_APART = """
    if scope is not home and scope.table is not home.table:
        return {await}enter_apart(node, {is_async})(scope, parent, config_scope)"""

_CLAIM = """
    if {is_contested}:
        value = {drive}(build.claim(node, {config_scope}, {blocking}))
        if value is not NOTHING:
            return value"""

_STORE = """
    home.cache[node] = value
    if build.latch is not None:
        build.wake()"""

# Runs with and without a user share their nodes, so only the build can tell that one is lacking.
_CHECK = """
    check_lifetimes(node, scope, parent)"""

_OWN_CONFIG = {
    "run": "build.scope.root",
    "thread": f"home_at(build.scope, {THREAD})",
    "user": f"home_at(build.scope, {USER})",
    "tenant": "build.scope.tenant",
}


class Form(NamedTuple):
    """Which of a node's functions: for `get` or for `aget`."""

    is_async: bool
    is_apart: bool = False
    """Whether each argument gets a build of its own."""
    is_traced: bool = False
    """Whether each instance is reported."""


def functions_of(node: Node, form: Form, helpers: Mapping[str, Any]) -> dict[str, Any]:
    """The node's `enter` and `build_node`, among the names that they use. `helpers` has those that all nodes use."""
    if (names := node.functions.get(form)) is None:
        names = {**helpers, "node": node}
        for code in _compiled(_Writer(node, form, helpers, names).source()):
            label = f"{code.co_name} {node.definition.id}"  # a copy for each node, which Python tunes to its factory
            names[code.co_name] = FunctionType(code.replace(co_name=label, co_qualname=label), names)
        names = node.functions.setdefault(form, names)
    return names


class _Writer:
    """Writes one node's source, and puts what it names in `names`."""

    def __init__(self, node: Node, form: Form, helpers: Mapping[str, Any], names: dict[str, Any]) -> None:
        self._node, self._form, self._helpers, self._names = node, form, helpers, names
        self._await = "await " if form.is_async else ""
        self._config_scope = _OWN_CONFIG.get(node.lifetime, "config_scope")
        self._is_in_run = node.is_cached and not node.is_shared

    def source(self) -> str:
        node, is_async = self._node, self._form.is_async
        words = {"await": self._await, "blocking": not is_async, "config_scope": self._config_scope}
        if is_async:
            # The garbage collector may close a coroutine from another context.
            words |= {"def": "async def", "drive": "await wait_on", "is_current": "get_current() is build"}
        else:
            words |= {"def": "def", "drive": "block_on", "is_current": "True"}
        # A shared instance is built rarely, and its claim may have moved, so it always takes the long way.
        words["is_contested"] = "home.claims.setdefault(node, build) is not build" if self._is_in_run else "True"

        find_home, claim, store = "    home = scope.keeper", "", ""
        if node.is_cached:
            find_home = (_FIND_RUN if self._is_in_run else _FIND_SHARED).format(level=node.level)
            claim, store = _CLAIM.format(**words), _STORE
        return (_ENTER + _BUILD).format(
            **words,
            check="" if node.lifetimes.isdisjoint(("user", "thread")) else _CHECK,
            find_home=find_home,
            go_apart="" if self._form.is_apart or node.is_shared else _GO_APART.format(**words, is_async=is_async),
            must_finish="True" if node.needs_record else "build.noted is not None or parent is not None",
            claim=claim,
            steps="\n".join(f"        {line}" for line in self._steps()),
            must_keep="True" if node.needs_record or self._form.is_traced else "build.noted is not mark",
            store=store,
        )

    def _steps(self) -> Iterator[str]:
        call = self._node.call
        assert call is not None
        if self._form.is_traced:
            yield "build.report_start(node)"
        if self._form.is_async and self._node.definition.options.get("dependencies"):
            yield from self._activate()
            yield "await await_declared(build)"
        for number, argument in enumerate((*call.args, *call.kwargs.values())):
            yield from self._argument(f"a{number}", number, argument)

        passed = [f"a{number}" for number in range(len(call.args))]
        keywords = [f"{self._name(f'k{n}', name)}: a{n}" for n, name in enumerate(call.kwargs, len(call.args))]
        if keywords:
            passed.append(f"**{{{', '.join(keywords)}}}")
        yield from self._activate()
        yield from self._call(self._name("target", call.target), passed)
        if call.finish:
            yield f"value = {self._computed('finish', call.finish)}(build, value)"
        if not is_plain_class(call.target):
            yield "if type(value) in UNFINISHED:"
            yield f"    value = {'await build.aopen' if self._form.is_async else 'build.open'}(value, mark)"
        if self._node.is_cached and "ttl" in self._node.definition.options:
            yield "build.start_ttl(node, value)"

    def _call(self, target: str, passed: list[str]) -> Iterator[str]:
        here = f"value = {target}({', '.join(passed)})"
        recipe = self._node.recipe
        if self._form.is_async and not (recipe and recipe.is_async):
            elsewhere = f"value = await build.call_for_sync_caller({', '.join([target, *passed])})"
            yield from ("if get_sync_caller() is None:", f"    {here}", "else:", f"    {elsewhere}")
        else:
            yield here

    def _activate(self) -> Iterator[str]:
        """From here on, what is looked up belongs to this node."""
        yield "build.node = node"
        if self._node.lifetime not in _OWN_CONFIG:
            yield "build.callers_config_scope = config_scope"

    def _argument(self, variable: str, number: int, argument: Argument) -> Iterator[str]:
        if isinstance(argument, Given):
            yield f"{variable} = {self._name(f'given{number}', argument.value)}"
        elif isinstance(argument, Computed):
            yield from self._activate()
            yield f"{variable} = {self._computed(f'get{number}', argument)}(build)"
        elif (needed := self._node.needs[argument.question][1]) is None:
            look_up = "await alook_up" if self._form.is_async else "look_up"
            yield from self._activate()
            yield f"{variable} = {look_up}(build, {self._name(f'question{number}', argument.question)})"
        elif needed.definition.slot is not None:
            holder = "home" if self._is_at_home(needed) else f"build.scope.at({needed.level})"
            yield f"{variable} = {holder}.values[{needed.definition.slot}]"
        elif needed.call is None:
            yield f"{variable} = {self._name(f'given{number}', needed.definition.value)}"
        elif needed.is_cached:
            cache = "home.cache" if self._is_at_home(needed) else f"build.scope.caches[{needed.level}]"
            yield f"{variable} = {cache}.get({self._name(f'node{number}', needed)}, NOTHING)"
            yield f"if {variable} is NOTHING:"
            yield from (f"    {line}" for line in self._build(variable, number, needed))
        else:
            yield from self._build(variable, number, needed)

    def _build(self, variable: str, number: int, needed: Node) -> Iterator[str]:
        """Make the argument in this build if it will be kept in this build's home, and else in a build of its own."""
        functions = functions_of(needed, self._form, self._helpers)
        config_scope = "None" if needed.lifetime in _OWN_CONFIG else self._config_scope
        build, enter = (
            self._name(f"build{number}", functions["build_node"]),
            self._name(f"enter{number}", functions["enter"]),
        )
        in_this_build = f"{variable} = {self._await}{build}(build, {config_scope})"
        in_its_own = f"build.node = None; {variable} = {self._await}{enter}(build.scope, build, {config_scope})"
        if self._form.is_apart or _needs_own_build(needed):
            yield in_its_own
        elif not needed.is_cached or self._is_at_home(needed):
            yield in_this_build
        else:
            yield from (f"if home.level == {needed.level}:", f"    {in_this_build}", "else:", f"    {in_its_own}")

    def _is_at_home(self, needed: Node) -> bool:
        return self._is_in_run and needed.level == self._node.level

    def _computed(self, name: str, step: Computed) -> str:
        if self._form.is_async and step.aget:
            return f"await {self._name(name, step.aget)}"
        return self._name(name, step.get)

    def _name(self, name: str, value: Any) -> str:
        self._names[name] = value
        return name


def _needs_own_build(node: Node) -> bool:
    """Others run while an async factory waits. And a shared instance's tasks must not keep the requester's build."""
    return node.is_shared or (node.recipe is not None and node.recipe.is_async)


@lru_cache(maxsize=1024)
def _compiled(source: str) -> list[CodeType]:
    filename = f"<agentroster builder {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # for tracebacks
    return [each for each in compile(source, filename, "exec").co_consts if isinstance(each, CodeType)]
