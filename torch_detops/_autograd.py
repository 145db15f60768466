"""Gives an op its backward, and a call that skips most of what torch's general route costs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._calls import Options, eager_call, option_names, traceable_call

Tensors = Sequence[Tensor | None]


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work, for which the kernels have no rules."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def fake_gradients(inputs: Sequence[Tensor], grads: Tensors) -> tuple[Tensor, ...]:
    """What a backward kernel returns: an input whose output has no gradient gets no images."""
    return tuple(
        like.new_empty((0 if grad is None else like.shape[0], *like.shape[1:]))
        for like, grad in zip(inputs, grads, strict=True)
    )


def differentiable(
    op: Any,
    defaults: Mapping[str, Any],
    save: Callable[[Any, Tensors, Any], None],
    backward: Callable[..., Tensors],
) -> Callable[[Tensors, Options], Any]:
    """Registers the backward of `op`, and returns `call(tensors, options)`.

    `save(ctx, tensors, output)` keeps what `backward(ctx, *grads)` needs besides `ctx.options`.
    `defaults` are those of `eager_call`.
    """

    def setup_context(
        ctx: Any, inputs: Tensors, output: Any, keyword_only_inputs: Any = None
    ) -> None:
        ctx.options = keyword_only_inputs
        save(ctx, inputs, output)

    def needed_gradients(ctx: Any, *grads: Tensor | None) -> Tensors:
        # torch leaves trailing default arguments out of the inputs.
        results = dict(enumerate(backward(ctx, *grads)))
        return tuple(
            results.get(i) if need else None for i, need in enumerate(ctx.needs_input_grad)
        )

    torch.library.register_autograd(op, needed_gradients, setup_context=setup_context)
    names, traceable, direct = option_names(op), traceable_call(op), eager_call(op, defaults)

    def run(tensors: Tensors, options: Options) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return direct(tensors, options)

    def forward(ctx: Any, *inputs: Any) -> Any:
        *tensors, options = inputs
        output = run(tensors, options)
        setup_context(ctx, tensors, output, dict(zip(names, options, strict=True)))
        return output

    # The registered route spends ten times a small op's time on filling in defaults.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(needed_gradients)}
    eager: Any = type(op.__name__.split(".")[0], (torch.autograd.Function,), methods)

    def call(tensors: Tensors, options: Options) -> Any:
        # Tracers must see the op itself, and torch.func's wrappers can hide who requires grad.
        if (
            torch.compiler.is_compiling()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
        ):
            return traceable(tensors, options)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return eager.apply(*tensors, options)
        return run(tensors, options)

    return call
