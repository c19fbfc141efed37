"""`Plugin`: credentials, models and tools, declared in code or in a `definition.json`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import entry_points
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from agentroster._registry.batches import Batches
from agentroster._registry.registry import Registry
from agentroster._values.ids import ComponentId
from agentroster._values.json_schema import schema_faults
from agentroster._values.settings import did_you_mean
from agentroster.errors import ComponentNotFound, DuplicateComponent, InvalidDefinition
from agentroster.sources import definitions
from agentroster.sources.features import Credential, model_source, tool_source
from agentroster.sources.problems import BadFile, Problem
from agentroster.sources.properties import Parameters, misspelt
from agentroster.sources.sizes import check_size

FeatureType = Literal["credential", "model", "tool"]
_TYPES: tuple[FeatureType, ...] = ("credential", "model", "tool")
MAX_FEATURES = 20_000
MAX_PROBLEMS = 100
_ENTRY_POINTS = "agentroster.plugins"


class Feature(dict[str, Any]):
    """A feature's definition. Its keys can be read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Plugin:
    """Credentials, models and tools under one name, declared in code or loaded from a `definition.json`.

        plugin = Plugin.load("definition.json")
        plugin.install(registry, handlers={"send": send})
        await registry.tools.invoke("mail/send", {"to": "support"})

    A feature's `parameters` are a list of properties, or a map of them by name, and become JSON Schema 2020-12. A text
    is a string, or a map by locale of which `en_US` is used. A property's `type` is one of these:

    - `string`, `encrypted_string`, `boolean`, `integer` or `number`;
    - `object`, which takes its `properties`, and others only if it has `additional_properties` or no properties;
    - `array`, of its `items`;
    - `discriminated_union`: one of `any_of`, chosen by the field that `discriminator` names;
    - `resource_locator`: `{"mode_name": one of its modes, "value": text}`;
    - `resource_mapper`: `{"mapping_mode": "manual" or "auto", "value": ...}`;
    - `file_ref`: `{"source": "mem" or "oss", "filename": ..., "content": ...}`;
    - `credential_id`, with a `credential_name`. It is left out of the schema, so a model cannot choose the credential.

    A feature has at most 2,000 properties, at all depths together.

    A property may have `required`, `default`, `constant`, `enum`, `minimum`, `maximum`, `min_length`, `max_length`,
    `min_items`, `max_items` and `ai.llm_description`. One with `display` is required only while it is shown.
    `display.show` and `display.hide` compare other fields, or their defaults, by value or with `$eq`, `$ne`, `$in`,
    `$nin`, `$gt`, `$gte`, `$lt`, `$lte`, `$exists`, `$size`, `$regex` without options, `$mod` with remainder 0, `$and`,
    `$or` and `$nor`.
    """

    def __init__(self, /, name: str, **metadata: Any) -> None:
        """`metadata` is kept as it is. Lists under `credentials`, `models` and `tools` are registered."""
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+(/[\w.-]+)*", name, re.ASCII):
            raise InvalidDefinition(f'{name!r} is not a valid plugin name. Use ASCII letters, digits, "_", "-" and "."')
        if typo := misspelt(metadata, tuple(f"{type}s" for type in _TYPES)):
            raise InvalidDefinition(f"the plugin has {typo}")
        self.name = name
        self._features: dict[str, dict[str, Feature]] = {type: {} for type in _TYPES}
        self._file: Path | None = None
        self._text = ""
        self._around: dict[str, Any] | None = None  # the keys beside "plugin", in a file that has that wrapper
        for type in _TYPES:
            if not isinstance(features := metadata.pop(f"{type}s", None) or [], list | tuple):
                raise InvalidDefinition(f"{type}s must be a list")
            for feature in features:
                self.register(type, feature)
        self.metadata: dict[str, Any] = definitions.plain(metadata)

    def __repr__(self) -> str:
        return f"<Plugin {self.name}>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plugin:
        """Read a `definition.json`, bare or wrapped in `{"plugin": ...}`. It runs no code.

        The file is UTF-8 or UTF-16. Fractions are read as 64-bit floats. Unknown keys and translations are kept for
        `save`, but a key that looks like a typo of a rule such as `required` is a problem. A file has at most:

        - 16 MB, 100 levels, 500,000 values, and 20,000 features of a type;
        - 20,000 values in display conditions, which compare no field whose default is over 10,000 characters;
        - 5,000 properties of the types `file_ref`, `resource_locator` and `resource_mapper`;
        - 2,000 patterns of 200,000 characters together. 20 may compile to over 300 KB, as long repetitions can.
        """
        file = Path(path).expanduser()
        data, text = definitions.read(file)
        is_wrapped = isinstance(data, dict) and "name" not in data and isinstance(data.get("plugin"), dict)
        body = data.pop("plugin") if is_wrapped else data
        if not isinstance(body, dict) or "name" not in body:
            raise BadFile.at(file, 1, 'a plugin\'s definition is a JSON object with a "name"')
        try:
            check_size([data, body] if is_wrapped else body)
            plugin = cls(**body)
            plugin._around = definitions.plain(data) if is_wrapped else None
        except (InvalidDefinition, DuplicateComponent, ValueError) as error:
            raise BadFile.at(file, None, str(error)) from None
        plugin._file, plugin._text = file, text
        return plugin

    @staticmethod
    def available() -> list[str]:
        """The names of the plugins that installed packages offer. None of them is imported.

        They are the entry points in the group `agentroster.plugins`.
        """
        return sorted(entry_points(group=_ENTRY_POINTS).names)

    @classmethod
    def from_package(cls, name: str) -> Plugin:
        """Import one of those. Its entry point is a `Plugin`, or a function that returns one."""
        for point in entry_points(group=_ENTRY_POINTS, name=name):
            found = point.load()
            if not isinstance(plugin := found() if callable(found) else found, cls):
                raise InvalidDefinition(f"the entry point {point.value} gives a {type(plugin).__name__}, not a Plugin")
            return plugin
        raise ComponentNotFound(
            f'no installed package offers the plugin "{name}".{did_you_mean(name, cls.available())}'
        )

    def register(self, type: FeatureType, feature: Mapping[str, Any], *, replace: bool = False) -> None:
        """Add a `"credential"`, a `"model"` or a `"tool"`, given as it would stand in a `definition.json`."""
        features = self._of(type)
        if not isinstance(feature, Mapping) or not isinstance(name := feature.get("name"), str):
            raise InvalidDefinition(f'{type} number {len(features) + 1} must be an object with a "name"')
        if name in features and not replace:
            raise DuplicateComponent(f'the {type} "{name}" is given twice')
        if name not in features and len(features) >= MAX_FEATURES:
            raise InvalidDefinition(f"a plugin has at most {MAX_FEATURES:,} {type}s")
        data = definitions.plain(feature, depth=2)  # in a list, in the plugin
        features[name] = Feature({key: data.get(key, value) for key, value in feature.items()})

    def resolve(self, type: FeatureType, name: str) -> Feature:
        """The definition of one feature. Raises `ComponentNotFound`."""
        if name not in (features := self._of(type)):
            raise ComponentNotFound(f'Feature "{name}" not registered')
        return features[name]

    def serialize(self) -> dict[str, Any]:
        """`{"plugin": ...}` as JSON, without functions. Credentials' values are never part of a plugin."""
        lists = {f"{type}s": list(self._features[type].values()) for type in _TYPES}
        body = {"name": self.name, **self.metadata, **lists}
        return definitions.plain({**(self._around or {}), "plugin": body})  # type: ignore[no-any-return]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `definition.json`: bare, as they are published, unless it was loaded with the wrapper."""
        if secrets := self._check({}, only="is secret"):
            raise BadFile(secrets)
        serialized = self.serialize()
        definitions.write(Path(path).expanduser(), serialized["plugin"] if self._around is None else serialized)

    def problems(self) -> list[Problem]:
        """What would keep it from being installed. After 100 problems it looks no further."""
        return self._check({})

    def _check(self, converted: dict[tuple[str, str], Parameters], only: str = "") -> list[Problem]:
        """The problems that say `only`. `converted` gets each feature's parameters, by its type and name."""
        ids: dict[ComponentId, str] = {}
        problems = (
            Problem(self._file, definitions.line_of(self._text, name, f"{type}s"), f'{type} "{name}": {fault}')
            for type in _TYPES
            for name, feature in self._features[type].items()
            for fault in self._faults(type, feature, ids, converted)
            if only in fault
        )
        return list(islice(problems, MAX_PROBLEMS))

    def install(
        self,
        registry: Registry,
        handlers: Mapping[str, Callable[..., Any]] | None = None,
        models: Callable[[dict[str, Any]], Any] | None = None,
    ) -> list[ComponentId]:
        """Register every feature under the plugin's name, or none. Returns the ids that it added.

        - A tool's handler is the one in `handlers`, or else the feature's own `invoke`. It gets validated `parameters`
          with their defaults, and `credentials` if it takes them. Without one, the tool is listed but calling it
          raises.
        - A credential is a `Required()` that the app or each tenant fills with a dict. Each call and `validate()` check
          the dict against its parameters.
        - A model is what `models(definition)` returns. Without `models`, it is listed but never chosen. Its `pricing`
          is in `metadata.extra`, and is not used for costs, since files do not say what unit it is in.
        """
        converted: dict[tuple[str, str], Parameters] = {}
        if problems := self._check(converted):
            raise BadFile(problems)
        tools, handlers = self._features["tool"], handlers or {}
        for name, handler in handlers.items():
            if name not in tools or not callable(handler):
                raise InvalidDefinition(
                    f'"{name}" must be a tool of {self.name}, with a function.{did_you_mean(name, tools)}'
                )
        batches = Batches(registry)
        credentials = {n: Credential(self._id("credential", n), f) for n, f in self._features["credential"].items()}
        # The app may have filled a credential already.
        sources = {each.id: each.source() for each in credentials.values() if not batches.sees(each.id)}
        for name, feature in self._features["model"].items():
            sources[self._id("model", name)] = model_source(self.name, definitions.plain(feature), models)
        for name, feature in tools.items():
            id, own = self._id("tool", name), handlers[name] if name in handlers else feature.get("invoke")
            function = own if callable(own) else None
            sources[id] = tool_source(id, feature, converted["tool", name], function, credentials, batches.registry)
        batches.commit(sources)
        return sorted(sources)

    def _of(self, type: str) -> dict[str, Feature]:
        if type not in _TYPES:
            raise InvalidDefinition(f"a feature's type is credential, model or tool, not {type!r}")
        return self._features[type]

    def _id(self, type: str, name: str) -> ComponentId:
        return ComponentId(f"{self.name}/{name}", type)

    def _faults(
        self, type: str, feature: Feature, ids: dict[ComponentId, str], converted: dict[tuple[str, str], Parameters]
    ) -> Iterator[str]:
        try:
            if (other := ids.setdefault(self._id(type, feature.name), feature.name)) != feature.name:
                yield f'it has the same id as "{other}", once both are normalised'
            parameters = Parameters(None if type == "model" else feature.get("parameters"))
        except ValueError as error:
            yield str(error)
            return
        converted[type, feature.name] = parameters
        if typo := misspelt(feature, ("parameters",)):
            yield f"it has {typo}"
        yield from schema_faults(parameters.schema)
        for name in (name for name in parameters.credentials if name not in self._features["credential"]):
            yield f'the plugin has no credential "{name}".{did_you_mean(str(name), self._features["credential"])}'
