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
_PLAIN = (type(None), str, int, float, torch.SymInt, torch.SymFloat)


def option_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.kwarg_only]


def frozen(value: Any) -> Any:
    """An option as plain numbers, which no one can change."""
    if isinstance(value, _PLAIN):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(value) if isinstance(value, list) else value


def is_plain(value: Any) -> bool:
    """The compiler takes NumPy's numbers for tensors, which no option of an op may be."""
    if isinstance(value, (list, tuple)):
        return all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN)


def traceable_call(op: Any) -> Call:
    """`call(inputs, options)`, by the route that tracers can follow."""
    invoke, names = with_value_errors(op), option_names(op)

    def call(inputs: Sequence[Any], options: Options) -> Any:
        given = dict(zip(names, options, strict=True))
        if torch.compiler.is_dynamo_compiling() and not all(map(is_plain, options)):
            return torch.compiler.disable(invoke)(*inputs, **given)
        return invoke(*inputs, **given)

    return call


def eager_call(op: Any, defaults: Mapping[str, Any]) -> Call:
    """The same, leaving out options that are their `defaults`, as each is parsed anew."""
    invoke, invoke_directly = with_value_errors(op), with_value_errors(dispatch)
    slots = [(i, name, defaults.get(name)) for i, name in enumerate(option_names(op))]

    def call(inputs: Sequence[Any], options: Options) -> Any:
        given = {name: options[i] for i, name, default in slots if options[i] is not default}
        if has_torch_function(inputs) or torch.compiler.is_dynamo_compiling():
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
