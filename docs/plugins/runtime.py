"""A Griffe extension for what the source alone does not show, since it is made at import time."""

import importlib
import inspect
from typing import Any

import griffe

from jax_ops import activations


def _default(value: Any) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    if inspect.isclass(value):
        return value.__name__
    return "..." if callable(value) else repr(value)


def _parameters(function: Any, without: tuple[str, ...] = ()) -> griffe.Parameters:
    return griffe.Parameters(
        *(
            griffe.Parameter(
                name, kind=griffe.ParameterKind[p.kind.name.lower()], default=_default(p.default)
            )
            for name, p in inspect.signature(function).parameters.items()
            if name not in without
        )
    )


class Runtime(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:  # Griffe shows a section as code only under the plural.
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        # The named activations come from a factory.
        named = pkg["_src.activations.named"]
        for name in set(named.members) & set(activations.__all__) - {"activation"}:
            function = getattr(activations, name)
            docstring = griffe.Docstring(function.__doc__)
            member = griffe.Function(name, parameters=_parameters(function), docstring=docstring)
            named.set_member(name, member)

        # Flax writes the constructors of Linen's layers, and decides those of the stand-ins.
        linen = importlib.import_module("jax_ops.linen")
        for path in ("nnx.Conv", "nnx.ConvTranspose", *(f"linen.{n}" for n in linen.__all__)):
            module, name = path.split(".")
            layer = getattr(importlib.import_module(f"jax_ops.{module}"), name)
            parameters = _parameters(layer, without=("parent", "name"))
            init = griffe.Function("__init__", parameters=parameters)
            pkg[path].final_target.set_member("__init__", init)
