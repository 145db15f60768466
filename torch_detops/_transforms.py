"""Lets an op that has a backward pass work under torch.func and in forward mode."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._calls import Call, Options, Tensors


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work, for which the kernels have no rules."""
    return torch._C._are_functorch_transforms_active() or in_forward_mode()


def have_tangents(tensors: Tensors) -> bool:
    return in_forward_mode() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )


def _transpose(
    backward: Callable[..., Tensors], outputs: Sequence[Tensor], tangents: Tensors
) -> Tensors:
    """The outputs' tangents, from a backward pass, which is linear in the outputs' gradients."""

    def pairing(grads: dict[int, Tensor]) -> Tensor:
        pairs = zip(backward(*map(grads.get, range(len(outputs)))), tangents, strict=True)
        terms = ((a * b).sum() for a, b in pairs if a is not None and b is not None)
        return sum(terms, outputs[0].new_zeros(()))

    zeros = {i: torch.zeros_like(out) for i, out in enumerate(outputs) if out.is_floating_point()}
    return tuple(map(torch.func.grad(pairing)(zeros).get, range(len(outputs))))


def transformable_call(
    run: Call,
    keep: Callable[[Any, Tensors, Options, Any], Tensors],
    backward: Callable[..., Tensors],
) -> Call:
    """`keep(ctx, tensors, options, output)` returns the saved tensors that `backward` reads."""

    def gradients(ctx: Any, saved: Tensors, needs: Sequence[bool]) -> Callable[..., Tensors]:
        state = SimpleNamespace(
            options=ctx.options, needs_input_grad=needs, saved_tensors=saved[: ctx.num_kept]
        )
        return lambda *grads: backward(state, *grads)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*inputs: Any) -> Any:
            return run(inputs[:-1], inputs[-1].options)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            kept = keep(ctx, inputs[:-1], inputs[-1].options, output)
            ctx.num_kept = len(kept)
            # The rule for vmap needs both modes to save the same.
            saved = *kept, *((output,) if isinstance(output, Tensor) else output)
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            return gradients(ctx, ctx.saved_tensors, ctx.needs_input_grad)(*grads)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
            # torch turns forward mode off in here, for an enclosing jvp too, which would get zeros.
            with forward_ad._set_fwd_grad_enabled(True):
                saved: list[Any] = [
                    t if t is None else forward_ad.unpack_dual(t)[0] for t in ctx.saved_tensors
                ]
                pull_back = gradients(ctx, saved, [tangent is not None for tangent in tangents])
                results = _transpose(pull_back, saved[ctx.num_kept :], tangents)
            return results if len(results) > 1 else results[0]

    def call(tensors: Tensors, options: Options) -> Any:
        apply = torch.compiler.disable(Transformable.apply)  # not earlier: it imports the compiler
        # The options go in a box, or torch.func would look inside.
        return apply(*tensors, SimpleNamespace(options=options))

    return call
