"""The differentiable ops under torch.func and in forward mode."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torchvision.models.detection._utils import encode_boxes

import torch_detops as detops
from tests.backends import moved
from tests.detection_scenes import smooth_call
from tests.reference import detection_output as reference

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore::FutureWarning", "ignore::DeprecationWarning"
)
each_op = pytest.mark.parametrize("op", ["detection_output", "decode_boxes", "encode_boxes"])


def pair(op, seed, device="cpu"):
    """Our function and an independent one, each to a tuple, and inputs for them on the CPU."""
    call = smooth_call(seed, "center_size", "softmax", n=3)
    if op == "encode_boxes":
        anchors = call["boxes"].new_tensor([[0, 0, 10, 20], [5, 5, 30, 15]])
        return (
            lambda *x: (detops.encode_boxes(*moved(x, device), variances=(1, 1, 1, 1)).cpu(),),
            lambda *x: (encode_boxes(*x, torch.ones(4)),),
            (anchors + call["boxes"].view(-1, 4)[:2], anchors),
        )
    names = ["boxes", "scores", "anchors", "variances"][: 4 if seed % 2 else 2]
    if op == "decode_boxes":
        call = {name: call[name] for name in ("boxes", "anchors", *reference.DECODING_OPTIONS)}
    names = [name for name in names if torch.is_tensor(call.get(name))]

    def through(function, where):
        def run(*inputs):
            options = moved(call | dict(zip(names, inputs, strict=True)), where)
            result = function(options.pop("boxes"), **options)
            return moved((result,) if torch.is_tensor(result) else tuple(result[:2]), "cpu")

        return run

    theirs = reference.decode if op == "decode_boxes" else reference.detection_output
    return through(getattr(detops, op), device), through(theirs, "cpu"), tuple(map(call.get, names))


def energy(function):
    return lambda *inputs: sum(output.square().sum() for output in function(*inputs))


def every(inputs):
    return tuple(range(len(inputs)))


@each_op
@pytest.mark.parametrize("seed", range(4))
def test_jacobians(device, op, seed):
    ours, theirs, inputs = pair(op, seed, device)
    expected = jacobian(theirs, inputs)
    for transform in func.jacrev, func.jacfwd:
        torch.testing.assert_close(transform(ours, every(inputs))(*inputs), expected)
    dual = jacobian(ours, inputs, vectorize=True, strategy="forward-mode")
    torch.testing.assert_close(dual, expected)


@each_op
@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_hessians(op, outer, inner):
    ours, theirs, inputs = pair(op, 1)
    actual = outer(inner(energy(ours), every(inputs)), every(inputs))(*inputs)
    torch.testing.assert_close(actual, hessian(energy(theirs), inputs))


@each_op
def test_gradients_for_each_sample(op):
    ours, theirs, inputs = pair(op, 3)
    stacks = [torch.stack([1.1 * tensor, tensor]) for tensor in inputs]
    inside = torch.vmap(func.grad(energy(ours), every(inputs)))(*stacks)
    outside = func.grad(lambda *x: torch.vmap(energy(ours))(*x).sum(), every(inputs))(*stacks)
    for grads in inside, outside:
        torch.testing.assert_close([grad[1] for grad in grads], jacobian(energy(theirs), inputs))


@each_op
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_a_compiled_transform(op, transform):
    torch.compiler.reset()
    ours, theirs, inputs = pair(op, 2)
    compiled = torch.compile(transform(ours, every(inputs)), backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), jacobian(theirs, inputs))


ANCHORS = torch.tensor([[0.0, 0, 10, 20]])
# Of the offsets 0, along 1: the centre moves by a tenth of the size, which grows by a fifth.
TANGENT = torch.tensor([[0.0, 0, 2, 4]])


def test_vmap_compiles_whole():
    torch.compiler.reset()
    offsets = torch.zeros(3, 1, 4, requires_grad=True)
    mapped = torch.vmap(lambda row: detops.decode_boxes(row, ANCHORS))
    boxes = torch.compile(mapped, fullgraph=True, backend="aot_eager")(offsets)
    (grad,) = torch.autograd.grad(boxes[..., 2:].sum(), offsets)
    torch.testing.assert_close(grad, torch.tensor([1.0, 2, 1, 2]).expand(3, 1, 4))


def test_the_raw_op_passes_tangents_on_or_says_that_it_cannot():
    def decode(offsets):
        return torch.ops.torch_detops.decode_boxes(offsets, ANCHORS)

    offsets, direction = torch.zeros(1, 4), torch.ones(1, 4)
    with forward_ad.dual_level():
        boxes = decode(forward_ad.make_dual(offsets, direction))
        torch.testing.assert_close(forward_ad.unpack_dual(boxes).tangent, TANGENT)
    with pytest.raises(RuntimeError, match=r"call torch_detops\.decode_boxes"):
        func.jvp(decode, (offsets,), (direction,))
    with pytest.raises(RuntimeError, match=r"call torch_detops\.decode_boxes"):
        func.jacrev(decode)(offsets)
