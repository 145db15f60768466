"""The differentiable ops under torch.func and in forward mode."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian, jvp
from torch.utils.checkpoint import checkpoint
from torchvision.models.detection._utils import encode_boxes

import torch_detops as detops
from tests.backends import moved
from tests.detection_scenes import smooth_call
from tests.reference import detection_output as reference
from tests.scenes import generator

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore::FutureWarning", "ignore::DeprecationWarning"
)
TENSORS = ["boxes", "scores", "anchors", "variances"]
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
    names = TENSORS[: 4 if seed % 2 else 2]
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
def test_transforms_compile_whole(op):
    torch.compiler.reset()
    ours, theirs, inputs = pair(op, 2)

    def both(*inputs):
        grads = func.grad(energy(ours), every(inputs))(*inputs)
        return grads, func.jvp(ours, inputs, grads)[1]

    grads, tangents = torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close(grads, jacobian(energy(theirs), inputs))
    torch.testing.assert_close(tangents, jvp(theirs, inputs, grads)[1])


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


@pytest.mark.parametrize("decode", [detops.decode_boxes, torch.ops.torch_detops.decode_boxes])
def test_a_tangent_by_each_route(decode):
    def run(offsets):
        return decode(offsets, ANCHORS)

    def dual(function):
        with forward_ad.dual_level():
            boxes = function(forward_ad.make_dual(offsets, direction))
            return forward_ad.unpack_dual(boxes).tangent

    torch.compiler.reset()
    offsets, direction = torch.zeros(1, 4, requires_grad=True), torch.ones(1, 4)
    with torch.autograd.graph.save_on_cpu():
        hooked = dual(run)
    for tangent in (
        dual(run),
        dual(lambda x: checkpoint(partial(run, x), use_reentrant=False)),
        hooked,
        torch.compile(dual, backend="aot_eager")(run),
        func.jvp(run, (offsets,), (direction,))[1],
        func.jvp(func.functionalize(run), (offsets,), (direction,))[1],
        func.jacrev(run)(offsets).sum((2, 3)),
    ):
        torch.testing.assert_close(tangent, TANGENT)


@pytest.mark.parametrize("activation", ["none", "sigmoid", "softmax"])
@pytest.mark.parametrize("coding", [None, "center_size", "corner", "corner_size"])
def test_the_tangent_of_each_input_alone(coding, activation):
    for seed in range(4):
        call = smooth_call(seed, coding, activation, n=3)
        for name in [name for name in TENSORS if torch.is_tensor(call.get(name))]:
            direction = torch.randn(call[name].shape, generator=generator(seed)).double()

            def detect(module, value, call=call, name=name):
                return tuple(module.detection_output(**call | {name: value})[:2])

            actual = func.jvp(partial(detect, detops), (call[name],), (direction,))[1]
            expected = jvp(partial(detect, reference), call[name], direction)[1]
            torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("count", [0, 2])
def test_tangents_without_detections_are_zero(dtype, count):
    def detect(boxes, scores):
        return tuple(detops.detection_output(boxes, scores, max_detections=3)[:2])

    inputs = tuple(torch.full((1, count, size), torch.nan, dtype=dtype) for size in (4, 2))
    tangents = func.jvp(detect, inputs, inputs)[1]
    torch.testing.assert_close(tangents, (torch.zeros(1, 3, 4), torch.zeros(1, 3)))


def test_a_result_may_be_changed_in_place():
    def doubled(offsets):
        return detops.decode_boxes(offsets, ANCHORS).mul_(2)

    offsets = torch.zeros(1, 4)
    torch.testing.assert_close(func.jacrev(doubled)(offsets).sum((2, 3)), 2 * TANGENT)
    mapped = torch.vmap(doubled)(offsets[None].requires_grad_())
    assert mapped.add_(1).tolist() == [[[1, 1, 21, 41]]]


def test_pad_targets_passes_tangents_on():
    def pad(boxes):
        return detops.pad_targets([{"boxes": boxes, "labels": torch.tensor([1])}])[0]

    assert func.jvp(pad, (ANCHORS,), (TANGENT,))[1].tolist() == [TANGENT.tolist()]


def test_the_backward_pass_of_the_loss_passes_tangents_on():
    logits = torch.zeros(1, 1, 2, requires_grad=True)
    targets = detops.multibox_target(ANCHORS, ANCHORS[None], torch.tensor([[1]]))
    loss = detops.multibox_loss(torch.zeros(1, 1, 4), logits, targets)[1]

    def gradient(weight):
        return torch.autograd.grad(loss, logits, weight, retain_graph=True)[0]

    weight, direction = torch.tensor(1.0), torch.tensor(4.0)
    assert func.jvp(gradient, (weight,), (direction,))[1].tolist() == [[[2, -2]]]
    with forward_ad.dual_level():
        grad = gradient(forward_ad.make_dual(weight, direction))
        assert forward_ad.unpack_dual(grad).tangent.tolist() == [[[2, -2]]]
