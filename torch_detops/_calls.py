"""Calls an op without most of what torch's general route costs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from ._extension import dispatch, with_value_errors

Tensors = Sequence[Tensor | None]
# An op's keyword arguments, in the order of its schema. A dict would be a tenth of a small call.
Options = tuple[Any, ...]
Call = Callable[[Sequence[Any], Options], Any]


def option_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.kwarg_only]


def traceable_call(op: Any) -> Call:
    """`call(inputs, options)`, by the route that tracers can follow."""
    invoke, names = with_value_errors(op), option_names(op)

    def call(inputs: Sequence[Any], options: Options) -> Any:
        return invoke(*inputs, **dict(zip(names, options, strict=True)))

    return call


def eager_call(op: Any, defaults: Mapping[str, Any]) -> Call:
    """The same, leaving out options that are their `defaults`, as each is parsed anew."""
    invoke, invoke_directly = with_value_errors(op), with_value_errors(dispatch)
    slots = [(i, name, defaults.get(name)) for i, name in enumerate(option_names(op))]

    def call(inputs: Sequence[Any], options: Options) -> Any:
        given = {name: options[i] for i, name, default in slots if options[i] is not default}
        if has_torch_function(inputs):
            return invoke(*inputs, **given)
        return invoke_directly(op._handle, *inputs, **given)

    return call


def quickest_call(op: Any, defaults: Mapping[str, Any]) -> Call:
    """Whichever of the two suits the moment, for an op without a backward."""
    traceable, eager = traceable_call(op), eager_call(op, defaults)

    def call(inputs: Sequence[Any], options: Options) -> Any:
        traced = torch.compiler.is_compiling() or torch._C._is_tracing()
        return (traceable if traced else eager)(inputs, options)

    return call
