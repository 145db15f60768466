"""Gradients of detection_output and decode_boxes, with the selection held fixed."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_detops as detops
from tests import backends, op_calls, scenes
from tests.detection_scenes import FLOATS, INF, NAN, placed, smooth_call
from tests.reference import detection_output as reference

CODINGS = ["center_size", "corner", "corner_size"]
ACTIVATIONS = ["none", "sigmoid", "softmax"]


def gradients(function, call, names=("boxes", "scores"), create_graph=False):
    """Of a fixed random weighting of the float outputs, padding included."""
    inputs = {name: call[name].detach().requires_grad_() for name in names}
    result = function(**call | inputs)
    outputs = [result] if torch.is_tensor(result) else result[:2]
    rng = scenes.generator(0)
    loss = sum((out.cpu() * torch.randn(out.shape, generator=rng)).sum() for out in outputs)
    grads = torch.autograd.grad(loss, list(inputs.values()), create_graph=create_graph)
    return [gradient.cpu() for gradient in grads]


@pytest.fixture(params=["kernel", "composed"])
def our_gradients(request):
    """Gradients that may be differentiated in turn are composed of torch's ops."""
    return partial(gradients, detops.detection_output, create_graph=request.param == "composed")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("coding", [None, *CODINGS])
@pytest.mark.seeded
def test_gradients_equal_a_composed_pipeline(device, our_gradients, coding, activation):
    for seed in range(10):
        call = smooth_call(seed, coding, activation)
        actual = our_gradients(placed(call, device, "class-major"))
        expected = gradients(reference.detection_output, call)
        assert all(gradient.any() for gradient in expected)
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("coding", [None, *CODINGS])
def test_gradcheck(device, coding, activation):
    call = placed(smooth_call(len(activation) + len(coding or ""), coding, activation, n=3), device)
    inputs = [call.pop(name).requires_grad_() for name in ("boxes", "scores")]
    assert torch.autograd.gradcheck(lambda *x: detops.detection_output(*x, **call)[:2], inputs)


@pytest.mark.parametrize("classes", [1, 16, 17, 100])
@pytest.mark.parametrize("dtypes", [(0, 2), (2, 3), (3, 1)], ids=str)
def test_anchors_with_many_rows_and_classes(device, our_gradients, set_threads, classes, dtypes):
    set_threads(3)
    call = smooth_call(2, "corner", "softmax") | {"background": None, "multi_label": True}
    rng = scenes.generator(classes)
    call["boxes"] = torch.randn(2, 12, 4, generator=rng).to(FLOATS[dtypes[0]])
    # Distinct logits, so that rounding cannot change which rows are chosen.
    logits = torch.rand(2, 12, classes, generator=rng).argsort() / 16 + torch.arange(12)[:, None]
    logits[:, :, 1:2] = -INF
    call |= {"scores": logits.to(FLOATS[dtypes[1]]), "max_detections": 12 * classes + 70}
    call["iou_threshold"] = 1
    found = detops.detection_output(**placed(call, device))
    assert found.counts.tolist() == [12 * classes] * 2

    def of_the_same_rows(boxes, scores, **options):
        decoding = {key: options[key] for key in ("anchors", *reference.DECODING_OPTIONS)}
        labels, rows = (tensor.cpu() for tensor in found[2:4])
        index, valid = (torch.arange(2)[:, None], rows), labels >= 0
        chosen = scores.double().softmax(-1)[*index, labels]
        return reference.decode(boxes.double(), **decoding)[index] * valid[
            ..., None
        ], chosen * valid

    expected = gradients(of_the_same_rows, call)
    torch.testing.assert_close(our_gradients(placed(call, device)), expected)


@pytest.mark.parametrize("names", [("boxes", "scores"), ("boxes", "scores", "anchors")])
def test_gradients_under_a_checkpoint(device, names):
    call = smooth_call(0, "center_size", "softmax")
    checkpointed = partial(checkpoint, detops.detection_output, use_reentrant=False)
    actual = gradients(checkpointed, placed(call, device), names)
    torch.testing.assert_close(actual, gradients(reference.detection_output, call, names))


@pytest.mark.parametrize("function", [detops.detection_output, lambda **call: decode(**call)])
def test_options_are_those_of_the_forward_pass_and_anchors_may_be_from_inference(function):
    call = smooth_call(0, "center_size") | {"clip_hw": [90, 140], "variances": [0.1, 0.1, 0.2, 0.2]}
    if function is not detops.detection_output:
        call = {name: call[name] for name in ("boxes", "anchors", *reference.DECODING_OPTIONS)}

    def then_changed(**call):
        with torch.inference_mode():
            anchors = call["anchors"].clone()
        sides, variances = list(call["clip_hw"]), np.array(call["variances"])
        result = function(**call | {"anchors": anchors, "clip_hw": sides, "variances": variances})
        sides[:], variances[:] = [1, 1], 1
        return result

    expected = gradients(function, call, ["boxes"])
    torch.testing.assert_close(gradients(then_changed, call, ["boxes"]), expected)


def test_batched_gradients_equal_single_ones(device):
    call = placed(smooth_call(1, "center_size", "softmax", n=3), device)
    inputs = call.pop("boxes"), call.pop("scores")
    jacobian = partial(
        torch.autograd.functional.jacobian,
        lambda *x: detops.detection_output(*x, **call)[:2],
        inputs,
    )
    torch.testing.assert_close(jacobian(vectorize=True), jacobian())


@pytest.mark.parametrize("absent", [0, 1])
def test_opcheck_of_the_backward_kernel(absent):
    op, inputs, _ = op_calls.detection_output_backward(0)
    inputs[absent] = None
    with backends.cpu_kernels():
        torch.library.opcheck(op.default, tuple(inputs))


def test_the_backward_kernel_takes_rows_that_name_no_candidate_for_padding(device):
    op, inputs, _ = op_calls.detection_output_backward(0)
    inputs[8][0], inputs[8][1, ::2], inputs[9][1, 1::2] = 20, -5, 2**40
    assert not any(grad.any() for grad in op(*backends.moved(inputs, device)))


def test_gradients_are_differentiable(device):
    call = placed(smooth_call(1, "center_size", "softmax", n=3), device)
    inputs = [call.pop(name).requires_grad_() for name in ("boxes", "scores")]
    detect = lambda *x: detops.detection_output(*x, **call)[:2]  # noqa: E731
    assert torch.autograd.gradgradcheck(detect, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_gradients_have_the_dtype_of_their_input(device, our_gradients, dtype):
    call = smooth_call(0, "center_size", "softmax") | {"variances": (0.1, 0.1, 0.2, 0.2)}
    call |= {name: call[name].to(dtype) for name in ("boxes", "scores", "anchors")}
    actual = our_gradients(placed(call, device))
    torch.testing.assert_close(actual, gradients(reference.detection_output, call))
    assert [gradient.dtype for gradient in actual] == [dtype, dtype]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_dropped_anchor_gets_zero_whatever_it_holds(device, our_gradients, activation, bad):
    """Padding rows must not send a gradient to anchor 0 or to the last one."""
    call = smooth_call(0, "center_size", activation) | {"max_detections": 50}
    call["boxes"][:, [0, -1]] = call["scores"][:, [0, -1]] = bad
    call["anchor_mask"] = call["scores"][..., 0].isfinite()
    for gradient in our_gradients(placed(call, device)):
        assert gradient.isfinite().all() and gradient.any() and not gradient[:, [0, -1]].any()


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0), (2, 5, 3)], ids=str)
@pytest.mark.parametrize("max_detections", [0, 4])
def test_no_detections_give_zero_gradients(device, our_gradients, shape, max_detections):
    call = {"boxes": torch.ones(*shape[:2], 4), "scores": torch.ones(shape), "score_threshold": 2}
    call |= {"anchors": torch.ones(shape[1], 4), "activation": "softmax", "background": None}
    actual = our_gradients(placed(call, device) | {"max_detections": max_detections})
    torch.testing.assert_close(actual, [0 * call["boxes"], 0 * call["scores"]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["boxes", "scores"])
def test_one_input_and_one_output_suffice(device, our_gradients, name):
    call = smooth_call(3, "center_size", "sigmoid")
    (expected,) = gradients(reference.detection_output, call, [name])
    torch.testing.assert_close(our_gradients(placed(call, device), [name]), [expected])
    call = placed(call, device)
    call[name].requires_grad_()
    found = detops.detection_output(**call)
    assert not any(tensor.requires_grad for tensor in found[2:])
    found.to_list()[0][name].sum().backward()
    assert call[name].grad[0].any() and not call[name].grad[1].any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_where_gradients_are_off(device, mode):
    call = placed(smooth_call(0, "center_size"), device)
    call["boxes"].requires_grad_()
    with mode():
        assert not any(tensor.requires_grad for tensor in detops.detection_output(**call))


@pytest.mark.parametrize("coding", CODINGS)
def test_anchors_and_variances_get_gradients_too(device, coding):
    """A refinement stage passes boxes that it decoded as the next stage's anchors."""
    for seed in range(10):
        call = smooth_call(seed, coding)
        names = [name for name in ("anchors", "variances") if torch.is_tensor(call[name])]
        actual = gradients(detops.detection_output, placed(call, device), names)
        expected = gradients(reference.detection_output, call, names)
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("coding", CODINGS)
def test_decode_boxes_gradients(device, coding):
    for seed in range(10):
        call = decoding_call(seed, coding, n=3)
        names = [name for name in ("boxes", "anchors", "variances") if torch.is_tensor(call[name])]
        expected = gradients(reference.decode, call, names)
        call = placed(call, device)
        torch.testing.assert_close(gradients(decode, call, names), expected, rtol=1e-10, atol=1e-12)
    offsets = call.pop("boxes").requires_grad_()
    assert torch.autograd.gradcheck(lambda offsets: decode(offsets, **call), [offsets])


def decode(boxes, anchors, **options):
    return detops.decode_boxes(boxes, anchors, **options)


def decoding_call(seed, coding, n):
    call = smooth_call(seed, coding, n=n)
    return {name: call[name] for name in ("boxes", "anchors", *reference.DECODING_OPTIONS)}


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.seeded
def test_gradients_of_the_offsets_alone(device, set_threads, coding):
    set_threads(3)
    for seed in range(16):
        call = decoding_call(seed, coding, n=[0, 17, 65, 2500][seed % 4])
        expected = gradients(reference.decode, call, ["boxes"])
        actual = gradients(decode, placed(call, device, "class-major"), ["boxes"])
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_size_that_overflows_or_is_capped_leaves_the_other_gradients(device, create_graph):
    offsets = torch.tensor([[0.0, 0, 1e4, 0]], device=device, requires_grad=True)
    anchors = torch.tensor([[0.0, 0, 10, 20]], device=device)
    for cap, expected in (None, math.inf), (4.0, 0):
        boxes = detops.decode_boxes(offsets, anchors, variances=(1, 1, 1, 1), max_log_scale=cap)
        weights = boxes.new_tensor([[-1, 0, 3, 1]])
        (grad,) = torch.autograd.grad(boxes, offsets, weights, create_graph=create_graph)
        assert grad.tolist() == [[20, 20, expected, 10]]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("cap", [None, 4.0])
@pytest.mark.parametrize("clip_hw", [None, (100, 100)])
@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e9])
def test_a_wild_offset_spoils_the_gradients_that_it_does_in_torch(
    device, create_graph, cap, clip_hw, column, value
):
    """Loss scalers find an overflow by the gradients that are not finite."""
    call = decoding_call(0, "center_size", n=1) | {"max_log_scale": cap, "clip_hw": clip_hw}
    offsets = torch.zeros(2, 1, 4, dtype=torch.float64)
    offsets[0, 0, column] = value
    inputs = offsets.requires_grad_(), offsets.detach().to(device).requires_grad_()
    boxes = (
        reference.decode(**call | {"boxes": inputs[0]}),
        decode(**placed(call, device) | {"boxes": inputs[1]}),
    )
    expected, actual = (
        torch.autograd.grad(result.sum(), leaf, create_graph=create_graph)[0]
        for result, leaf in zip(boxes, inputs, strict=True)
    )
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)
