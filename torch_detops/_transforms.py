"""Lets an op be differentiated by torch.func and in forward mode."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ._calls import Options, Tensors


class Rules(NamedTuple):
    """An op's derivatives. The last two read `ctx.saved_tensors` and `ctx.options`."""

    keep: Callable[[Any, Tensors, Options, Any], Tensors]  # (ctx, tensors, options, output)
    backward: Callable[..., Tensors]  # (ctx, *grads)
    push_forward: Callable[..., Any] | None  # (ctx, *tangents)


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work, for which the kernels have no rules."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _unpack(tensor: Tensor | None) -> Tensors:
    # There is only one level. A compiled graph enters it without telling forward_ad.
    return (None, None) if tensor is None else forward_ad.unpack_dual(tensor, level=0)


def have_tangents(tensors: Tensors) -> bool:
    # Looking is slow, so only under a transform, or where the compiler traces with its own tensors.
    possible = is_transformed() or type(tensors[0]) is not Tensor
    return possible and any(_unpack(tensor)[1] is not None for tensor in tensors)


class _Level(_SingleLevelFunction):
    """torch turns both modes off in `forward` and `jvp`, but enclosing transforms need them."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        *tensors, (run, ctx.rules, options, grad_enabled) = inputs
        with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True):
            output = run()
            kept = ctx.rules.keep(ctx, tensors, options, output)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return ctx.rules.backward(ctx, *grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            saved = [_unpack(tensor)[0] for tensor in ctx.saved_tensors]
            state = SimpleNamespace(options=ctx.options, saved_tensors=saved)
            return ctx.rules.push_forward(state, *tangents[:-1])


def record_level(run: Callable[[], Any], rules: Rules, tensors: Tensors, options: Options) -> Any:
    """Records `run()` for the innermost transform, as torch's own ops do at their Autograd key.

    An autograd.Function cannot be used from there, and from above it would break a compiled graph.
    """
    with enable_single_level_autograd_function():
        level: Any = _Level
        return level.apply(*tensors, (run, rules, options, torch.is_grad_enabled()))
