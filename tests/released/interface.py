"""Lists what programs may rely on. interface.json is this list for the released version."""

import inspect
import json
import tomllib
from importlib import import_module

import click
import msgspec

import hpcdl
from hpcdl.cli import hpcdl as root
from hpcdl.config import Config
from hpcdl.native.layers.registry import LAYERS
from hpcdl.recipes import recipe_path, recipes

# Beside the package's front, the manual points to these.
MODULES = {
    "hpcdl.native.backends.base": None,
    "hpcdl.native.layers.base": None,
    "hpcdl.export.formats": ["export"],
    "hpcdl.export.onnx.graph": ["Graph"],
    "hpcdl": hpcdl.__all__,
}


def commands(command=root, path="hpcdl"):
    yield path, command
    for name, each in command.commands.items() if isinstance(command, click.Group) else ():
        yield from commands(each, f"{path} {name}")


def command_line():
    for path, command in commands():
        yield path
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        yield f"{path} takes {[each.nargs for each in arguments]}"
        yield f"{path} needs {[each.opts[-1] for each in command.params if each.required]}"
        for option in (each for each in command.params if each not in arguments):
            for flag in option.opts + option.secondary_opts:
                yield f"{path} {flag}"
                yield from (f"{path} {flag} {each}" for each in getattr(option.type, "choices", ()))


def keys(prefix, table):
    for field in msgspec.structs.fields(table):
        default = "required" if field.required else json.dumps(field.default)
        yield f"{prefix}.{field.name} = {default}"
        kind = msgspec.inspect.type_info(field.type)
        for member in getattr(kind, "types", [kind]):
            yield from (f"{prefix}.{field.name} takes {v}" for v in getattr(member, "values", ()))


def config():
    for table in msgspec.structs.fields(Config)[:-1]:
        yield from keys(table.name, table.type)
    for name, layer in LAYERS.items():
        yield f"layer {name}"
        yield from keys(f"layer {name}", layer.Options)
    for name in recipes():
        tables = tomllib.loads(recipe_path(name).read_text())
        for index, layer in enumerate(tables.pop("layers")):
            yield f"recipe {name} layers.{index} is {layer['type']}"
        yield from (f"recipe {name} {table}.{key}" for table in tables for key in tables[table])


def python_names():
    """Each with its parameters: `name` if required, `name=` if not, and `*` before keywords."""
    for module, names in MODULES.items():
        found = vars(import_module(module)) if names is None else {}
        own = [k for k, v in found.items() if getattr(v, "__module__", "") == module]
        for name in names or own:
            value = getattr(import_module(module), name)
            yield f"{module}.{name}", parameters(value)
            for owner in getattr(value, "__mro__", ())[::-1]:
                if owner.__module__.startswith("hpcdl"):
                    for member in (each for each in vars(owner) if not each.startswith("_")):
                        yield f"{module}.{name}.{member}", parameters(getattr(value, member))


def parameters(value):
    try:
        listed = list(inspect.signature(value).parameters.values())
    except (TypeError, ValueError):
        return []
    marks = {2: "*{}=", 3: "*, {}", 4: "**{}="}  # by Parameter.kind
    return [
        marks.get(p.kind, "{}").format(p.name) + "=" * (p.default is not p.empty) for p in listed
    ]


def interface():
    return dict.fromkeys([*command_line(), *config()], ()) | dict(python_names())
