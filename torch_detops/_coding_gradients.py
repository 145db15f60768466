"""The derivatives of box coding, in torch ops: they run, compile and differentiate anywhere.

The formulas work on planes, [..., 4, N], since torch is slow along an axis of two or four.
The usual case goes to a kernel, which differentiates the coder itself.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._calls import Tensors
from ._dtypes import compute_dtype
from ._extension import has_kernels_for, ops, register
from ._transforms import is_transformed

# For the boxes or offsets, the anchors and the variances.
Gradients = tuple[Tensor, Tensor | None, Tensor | None]
DECODING_OPTIONS = "box_format", "coding", "variances", "max_log_scale", "clip_hw"


def kernel_suffices(grad: Tensor, for_anchors: bool) -> bool:
    return (
        type(grad) is Tensor  # a compiler does better with ops that it can fuse
        and has_kernels_for(grad)
        and grad.dim() < 4
        and not (for_anchors or torch.is_grad_enabled() or is_transformed())
    )


def _by_kernel(
    tensors: Sequence[Tensor | None], inverse: bool, options: Mapping[str, Any]
) -> Gradients:
    values = map(options.get, DECODING_OPTIONS)
    return ops._coding_backward.default(*tensors, inverse, *values), None, None


@register("_coding_backward")
def _fake_coding_backward(
    grad: Tensor, coded: Tensor, anchors: Tensor, variances: Tensor | None, *args: Any
) -> Tensor:
    return coded.new_empty(coded.shape, dtype=compute_dtype(coded, anchors, variances))


def _transposed(values: Tensor) -> Tensor:
    if values.dim() == 2:  # torch's own route for matrices is five times slower on so thin a one
        return _transposed(values.unsqueeze(0)).squeeze(0)
    return values.mT.contiguous()


def _planes(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return _transposed(rows.to(dtype))


def _constants(like: Tensor, numbers: Sequence[float]) -> Tensor:
    # Unlike torch.tensor, this copies nothing from the host.
    return torch.stack([like.new_full((1,), number) for number in numbers])


def _halves(planes: Tensor) -> tuple[Tensor, ...]:
    return planes.chunk(2, -2)


def _join(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second], -2)


def _as_centre_and_size(corner_grad: Tensor) -> tuple[Tensor, Tensor]:
    low, high = _halves(corner_grad)
    return low + high, (high - low) / 2


def _as_format(centre_grad: Tensor, size_grad: Tensor, box_format: str) -> Tensor:
    if box_format == "cxcywh":
        return _join(centre_grad, size_grad)
    return _join(centre_grad / 2 - size_grad, centre_grad / 2 + size_grad)


def _sizes_and_variances(
    like: Tensor, anchors: Tensor, variances: Tensor | None, options: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    first, second = _halves(_planes(anchors, like.dtype))
    sizes = second if options["box_format"] == "cxcywh" else second - first
    if variances is None:
        return sizes, _constants(like, options["variances"])
    return sizes, _planes(variances, like.dtype)


def _escapes_clipping(
    offsets: Tensor,
    anchors: Tensor | None,
    variances: Tensor | None,
    image_hw: Tensor | None,
    options: Mapping[str, Any],
) -> Tensor:
    """Whether each coordinate is the same with and without clipping, by the kernel's own bits."""
    kept = {name: options[name] for name in ("box_format", "coding", "variances", "max_log_scale")}
    if anchors is None:  # a box is its own anchor, moved by nothing
        offsets, anchors, variances = torch.zeros_like(offsets), offsets, None
        kept = {"box_format": options["box_format"], "coding": "corner"}
    per_class = offsets.dim() == 4
    tensors = offsets.movedim(0, 2) if per_class else offsets, anchors, variances, image_hw
    *inputs, image_hw = (None if tensor is None else tensor.detach() for tensor in tensors)
    decode = ops.decode_boxes.default
    with torch._C._AutoDispatchBelowAutograd():
        same = decode(*inputs, **kept) == decode(
            *inputs, image_hw, **kept, clip_hw=options["clip_hw"]
        )
    return same.movedim(2, 0) if per_class else same


def decode_gradients(
    grad: Tensor,
    offsets: Tensor,
    anchors: Tensor | None,
    anchor_variances: Tensor | None,
    image_hw: Tensor | None,
    options: Mapping[str, Any],
    for_anchors: bool,
) -> Gradients:
    """For [N, 4], [B, N, 4] or [C, B, N, 4] boxes. `options` are the op's keyword arguments.

    Without anchors, `offsets` are the boxes themselves. Only `for_anchors` are the gradients of the
    anchors and variances worked out.
    """
    if anchors is not None and kernel_suffices(grad, for_anchors):
        return _by_kernel((grad, offsets, anchors, anchor_variances, image_hw), False, options)
    dtype = compute_dtype(offsets, anchors, anchor_variances)
    if image_hw is not None or options["clip_hw"] is not None:
        grad = grad.where(
            _escapes_clipping(offsets, anchors, anchor_variances, image_hw, options), 0
        )
    if anchors is None and options["box_format"] == "xyxy":
        return grad, None, None
    grad = _planes(grad, dtype)
    centre_grad, size_grad = _as_centre_and_size(grad)
    if anchors is None:
        return _transposed(_join(centre_grad, size_grad)), None, None

    sizes, variances = _sizes_and_variances(grad, anchors, anchor_variances, options)
    offsets = _planes(offsets, dtype)
    shift, stretch = _halves(offsets * variances)

    # `scaled_grad` is for offsets * variances; `size_grad` becomes that of the anchor's size.
    if options["coding"] == "center_size":
        cap = options["max_log_scale"]
        size_grad = size_grad * (stretch if cap is None else stretch.clamp(max=cap)).exp()
        stretch_grad = size_grad if cap is None else size_grad.where(stretch <= cap, 0)
        scaled_grad = _join(centre_grad * sizes, stretch_grad * sizes)
        if for_anchors:
            size_grad = size_grad + centre_grad * shift
    elif options["coding"] == "corner_size":
        scaled_grad = grad * _join(sizes, sizes)
        if for_anchors:
            low, high = _halves(grad)
            size_grad = size_grad + low * shift + high * stretch
    else:
        scaled_grad = grad

    offsets_grad = _transposed(scaled_grad * variances)
    if not for_anchors:
        return offsets_grad, None, None
    anchors_grad = _as_format(centre_grad, size_grad, options["box_format"])
    return offsets_grad, _transposed(anchors_grad), _transposed(scaled_grad * offsets)


def encode_gradients(
    grad: Tensor,
    offsets: Tensor,
    boxes: Tensor,
    anchors: Tensor,
    anchor_variances: Tensor | None,
    options: Mapping[str, Any],
    for_anchors: bool,
) -> Gradients:
    """Likewise, for the `boxes` that gave `offsets`."""
    if kernel_suffices(grad, for_anchors):
        return _by_kernel((grad, boxes, anchors, anchor_variances, None), True, options)
    grad = _planes(grad, offsets.dtype)
    sizes, variances = _sizes_and_variances(grad, anchors, anchor_variances, options)
    scaled_grad, coding = grad / variances, options["coding"]
    if coding == "center_size":
        low, high = _halves(_planes(boxes, grad.dtype))
        shift_grad, stretch_grad = _halves(scaled_grad)
        box_grad = _as_format(shift_grad / sizes, stretch_grad / (high - low), "xyxy")
    else:
        box_grad = scaled_grad / _join(sizes, sizes) if coding == "corner_size" else scaled_grad
    if not for_anchors:
        return _transposed(box_grad), None, None

    offsets = _planes(offsets, grad.dtype)
    if coding == "center_size":
        shift = _halves(offsets * variances)[0]
        centre_grad, size_grad = -shift_grad / sizes, -(shift_grad * shift + stretch_grad) / sizes
    else:
        centre_grad, size_grad = _as_centre_and_size(-box_grad)
    if coding == "corner_size":
        low, high = _halves(box_grad * offsets * variances)
        size_grad = size_grad - low - high
    anchors_grad = _as_format(centre_grad, size_grad, options["box_format"])
    return _transposed(box_grad), _transposed(anchors_grad), _transposed(-scaled_grad * offsets)


def _classes_first(tensors: Tensors) -> list[Any]:
    """So that anchors and image sizes broadcast over them."""
    return [t if t is None or t.dim() < 4 else t.movedim(2, 0) for t in tensors]


def backward(gradients: Callable[..., Gradients], ctx: Any, grad: Tensor) -> Gradients:
    tensors = _classes_first((grad, *ctx.saved_tensors))
    first, *others = gradients(*tensors, ctx.options, any(ctx.needs_input_grad[1:3]))
    # Autograd sums over what was broadcast, and converts to each input's dtype.
    return first.movedim(0, 2) if grad.dim() == 4 else first, others[0], others[1]


def coded_tangent(
    gradients: Callable[..., Gradients], saved: Tensors, tangents: Tensors, options: Any
) -> Tensor:
    """Boxes do not interact, so the gradients of four unit outputs are all their slopes."""
    saved, tangents = _classes_first(saved), _classes_first(tangents[:3])
    like: Any = saved[0]
    dtype = compute_dtype(*saved[:3])
    for_anchors = any(tangent is not None for tangent in tangents[1:])
    columns = []
    for unit in torch.eye(4, dtype=dtype, device=like.device):
        slopes = gradients(unit.expand(like.shape), *saved, options, for_anchors)
        pairs = zip(slopes, tangents, strict=True)
        terms = (a * b for a, b in pairs if a is not None and b is not None)
        columns.append(sum(terms, unit.new_zeros(like.shape)).sum(-1))
    result = torch.stack(columns, -1)
    return result.movedim(0, 2) if like.dim() == 4 else result


def push_forward(gradients: Callable[..., Gradients], ctx: Any, *tangents: Tensor | None) -> Tensor:
    return coded_tangent(gradients, ctx.saved_tensors, tangents, ctx.options)
