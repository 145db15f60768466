"""Gives an op its derivatives, and a call that skips most of what torch's general route costs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._calls import Call, Options, Tensors, eager_call, frozen, option_names, traceable_call
from ._extension import registrations
from ._transforms import Rules, have_tangents, is_transformed, record_level


def fake_gradients(inputs: Sequence[Tensor], grads: Tensors) -> tuple[Tensor, ...]:
    """What a backward kernel returns: an input whose output has no gradient gets no images."""
    return tuple(
        like.new_empty((0 if grad is None else like.shape[0], *like.shape[1:]))
        for like, grad in zip(inputs, grads, strict=True)
    )


def _need_gradients(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def _register_derivatives(op: Any, plain: Call, rules: Rules) -> None:
    """As torch.library.register_autograd, which drops tangents and fails under torch.func."""
    arguments = op._schema.arguments
    defaults = {arg.name: arg.default_value for arg in arguments if arg.kwarg_only}
    absent = (None,) * (len(arguments) - len(defaults))

    def kernel(keyset: Any, *tensors: Tensor | None, **given: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it gets here from a frame that it has skipped
            return torch.compiler.disable(kernel)(keyset, *tensors, **given)

        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keyset & torch._C._after_autograd_keyset, *tensors, **given)

        dual = have_tangents(tensors)
        if not (dual or _need_gradients(tensors)):
            return run()
        # The dispatcher leaves out arguments that have their defaults.
        inputs, options = tensors + absent[len(tensors) :], tuple((defaults | given).values())
        if dual or is_transformed():
            return record_level(run, rules, inputs, options)
        return plain(inputs, options)

    registrations.impl(op, kernel, "Autograd", with_keyset=True)


def differentiable(
    op: Any,
    defaults: Mapping[str, Any],
    save: Callable[[Any, Tensors, Any], Tensors],
    backward: Callable[..., Tensors],
    push_forward: Callable[..., Any] | None = None,
) -> Call:
    """Registers the derivatives of `op`, and returns `call(tensors, options)`.

    `save(ctx, tensors, output)` returns what `backward(ctx, *grads)` and `push_forward(ctx,
    *tangents)` need as `ctx.saved_tensors`, besides `ctx.options`. `defaults` are those of
    `eager_call`.
    """
    names, traceable, direct = option_names(op), traceable_call(op), eager_call(op, defaults)

    def run(tensors: Tensors, options: Options) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return direct(tensors, options)

    def keep(ctx: Any, tensors: Tensors, options: Options, output: Any) -> Tensors:
        # The caller may change a list afterwards, and may have made its anchors in inference mode.
        ctx.options = {
            name: value if value is defaults.get(name) else frozen(value)
            for name, value in zip(names, options, strict=True)
        }
        saved = save(ctx, tensors, output)
        return [t.clone() if t is not None and t.is_inference() else t for t in saved]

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

    # Named after the op, for its grad_fn. An eager call reaches it without the dispatcher.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(needed_gradients)}
    plain: Any = type(op.__name__.split(".")[0], (torch.autograd.Function,), methods)
    rules = Rules(keep, needed_gradients, push_forward)
    _register_derivatives(op, lambda tensors, options: plain.apply(*tensors, options), rules)

    def call(tensors: Tensors, options: Options) -> Any:
        # Tracers and transforms must see the op itself.
        if torch.compiler.is_compiling() or torch._C._is_tracing() or is_transformed():
            return traceable(tensors, options)
        if _need_gradients(tensors):
            return plain.apply(*tensors, options)
        return run(tensors, options)

    return call
