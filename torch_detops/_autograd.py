"""Gives an op its derivatives, and a call that skips most of what torch's general route costs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._calls import Call, Options, Tensors, eager_call, option_names, traceable_call
from ._extension import registrations
from ._transforms import have_tangents, in_forward_mode, is_transformed, transformable_call


def fake_gradients(inputs: Sequence[Tensor], grads: Tensors) -> tuple[Tensor, ...]:
    """What a backward kernel returns: an input whose output has no gradient gets no images."""
    return tuple(
        like.new_empty((0 if grad is None else like.shape[0], *like.shape[1:]))
        for like, grad in zip(inputs, grads, strict=True)
    )


def _need_gradients(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _register_derivatives(op: Any, plain: Call, transformable: Call) -> None:
    """As torch.library.register_autograd, which would drop tangents without a word."""
    name, arguments = op.__name__.split(".")[0], op._schema.arguments
    defaults = {arg.name: arg.default_value for arg in arguments if arg.kwarg_only}
    absent = (None,) * (len(arguments) - len(defaults))

    def kernel(keyset: Any, *tensors: Tensor | None, **given: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it gets here from a frame that it has skipped
            return torch.compiler.disable(kernel)(keyset, *tensors, **given)
        dual = have_tangents(tensors)
        if not (dual or _need_gradients(tensors)):
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keyset & torch._C._after_autograd_keyset, *tensors, **given)
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(
                f"{name}: torch.func cannot differentiate the op itself; call torch_detops.{name}"
            )
        # The dispatcher leaves out arguments that have their defaults.
        options = tuple((defaults | given).values())
        return (transformable if dual else plain)(tensors + absent[len(tensors) :], options)

    registrations.impl(name, kernel, "Autograd", with_keyset=True)


def differentiable(
    op: Any,
    defaults: Mapping[str, Any],
    save: Callable[[Any, Tensors, Any], Tensors],
    backward: Callable[..., Tensors],
) -> Call:
    """Registers the derivatives of `op`, and returns `call(tensors, options)`.

    `save(ctx, tensors, output)` returns what `backward(ctx, *grads)` needs as `ctx.saved_tensors`,
    besides `ctx.options`. `defaults` are those of `eager_call`.
    """
    names, traceable, direct = option_names(op), traceable_call(op), eager_call(op, defaults)

    def run(tensors: Tensors, options: Options) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return direct(tensors, options)

    def keep(ctx: Any, tensors: Tensors, options: Options, output: Any) -> Tensors:
        ctx.options = dict(zip(names, options, strict=True))
        return save(ctx, tensors, output)

    def needed_gradients(ctx: Any, *grads: Tensor | None) -> Tensors:
        results = dict(enumerate(backward(ctx, *grads)))
        return tuple(
            results.get(i) if need else None for i, need in enumerate(ctx.needs_input_grad)
        )

    def forward(ctx: Any, *inputs: Any) -> Any:
        *tensors, options = inputs
        output = run(tensors, options)
        ctx.save_for_backward(*keep(ctx, tensors, options, output))
        return output

    # torch.func wants a separate setup_context, which would slow every small call.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(needed_gradients)}
    plain: Any = type(op.__name__.split(".")[0], (torch.autograd.Function,), methods)
    transformable = transformable_call(run, keep, needed_gradients)
    _register_derivatives(
        op, lambda tensors, options: plain.apply(*tensors, options), transformable
    )

    def call(tensors: Tensors, options: Options) -> Any:
        # Tracers must see the op itself. They can follow it through vmap, but no other transform.
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            differentiated = in_forward_mode() or (
                is_transformed() and any(t is not None and t.requires_grad for t in tensors)
            )
            return (transformable if differentiated else traceable)(tensors, options)
        if is_transformed():
            return transformable(tensors, options)
        if _need_gradients(tensors):
            return plain.apply(*tensors, options)
        return run(tensors, options)

    return call
