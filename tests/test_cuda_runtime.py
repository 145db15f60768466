"""Every op on CUDA: beside the CPU, and on other streams, threads and devices, and in graphs."""

import functools
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_detops as detops
from tests import backends
from tests.backends import moved
from tests.op_calls import CALLS

pytestmark = pytest.mark.cuda_only
every_call = pytest.mark.parametrize("name", CALLS)
needs_gpu = pytest.mark.no_emulation
FIXED_SHAPES = [name for name in CALLS if name != "nms"]
DIFFERENTIABLE = ["detection_output", "decode_boxes", "encode_boxes", "multibox_target-mining"]


class Call:
    """Holds its own inputs on `device`, and the CPU's answer for them."""

    def __init__(self, name, device, seed=0):
        self.op, args, options = CALLS[name](seed)
        with backends.cpu_kernels():
            self.expected = moved(self.op(*args, **options), "cpu")
        self.inputs = moved((args, options), device)

    def run(self):
        return self.op(*self.inputs[0], **self.inputs[1])

    def tensors(self):
        return list(filter(torch.is_tensor, tree_leaves(self.inputs)))

    def take_values_of(self, other):
        for mine, theirs in zip(self.tensors(), other.tensors(), strict=True):
            mine.copy_(theirs)
        self.expected = other.expected

    def check(self, result):
        assert {tensor.device for tensor in tree_leaves(result)} == {self.tensors()[0].device}
        backends.assert_same_tensors(result, self.expected)


def test_the_calls_cover_every_op(device):
    registered = {
        name.removeprefix("torch_detops::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("torch_detops::")
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
    }
    assert {name.split("-")[0] for name in CALLS} == registered


@every_call
def test_equals_the_cpu(device, name):
    call = Call(name, device)
    call.check(call.run())
    with pytest.raises(AssertionError):  # or stale data would pass the tests below
        call.check(Call(name, device, seed=1).run())


@every_call
def test_new_thread(device, name):
    call = Call(name, device)
    with ThreadPoolExecutor(1) as pool:
        call.check(pool.submit(call.run).result())


@needs_gpu
@every_call
def test_side_stream(device, name):
    """The right inputs arrive late, so work on any other stream would see the wrong ones."""
    call, fresh = Call(name, device), Call(name, device, seed=1)
    call.run()  # loading a kernel can synchronise the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        call.take_values_of(fresh)
        call.check(call.run())


@needs_gpu
@pytest.mark.parametrize("name", FIXED_SHAPES)
def test_graph_replays_on_fresh_data(device, name):
    """A capture also fails if the op waits for the device."""
    call, graph = Call(name, device), torch.cuda.CUDAGraph()
    call.run()
    with torch.cuda.graph(graph):
        result = call.run()
    for seed in (1, 2):
        call.take_values_of(Call(name, device, seed))
        graph.replay()
        call.check(result)


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
@every_call
def test_device_that_is_not_current(device, name):
    call = Call(name, torch.device("cuda", (device.index + 1) % torch.cuda.device_count()))
    call.check(call.run())
    assert torch.cuda.current_device() == device.index


@needs_gpu
def test_inputs_on_two_devices_are_refused(device):
    with pytest.raises(ValueError, match=rf"^nms: scores must be on {device} like boxes, got cpu"):
        detops.nms(torch.zeros(1, 4, device=device), torch.zeros(1), 0.5)


def loss(anchors, gt_boxes, gt_labels, logits, **options):
    targets = detops.multibox_target(anchors.detach(), gt_boxes, gt_labels, logits, **options)
    return detops.multibox_loss(logits[..., :4], logits, targets)


def gradients(call, wrap=lambda op: op):
    """Of the sum of the results, for each input that they depend on."""
    args, options = call.inputs
    args = [arg.detach().requires_grad_() if arg.is_floating_point() else arg for arg in args]
    op = wrap(loss if call.op is detops.multibox_target else call.op)
    total = sum(result.sum() for result in tree_leaves(op(*args, **options)))
    inputs = [arg for arg in args if arg.requires_grad]
    return torch.autograd.grad(total, inputs, materialize_grads=True)


@needs_gpu
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_graph_replays_the_backward_pass(device, name):
    call, graph = Call(name, device), torch.cuda.CUDAGraph()
    gradients(call)
    with torch.cuda.graph(graph):
        result = gradients(call)
    fresh = Call(name, "cpu", seed=1)
    call.take_values_of(fresh)
    graph.replay()
    torch.testing.assert_close(moved(result, "cpu"), gradients(fresh), rtol=1e-4, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", ["detection_output", "multibox_target-mining"])
def test_compiled_with_backward(device, name, mode):
    """With less overhead, torch records a graph in the second call, and replays it in the third."""
    torch.compiler.reset()
    compiled = functools.cache(functools.partial(torch.compile, mode=mode, fullgraph=True))
    for seed in range(3):
        ours = moved(gradients(Call(name, device, seed), compiled), "cpu")
        torch.testing.assert_close(ours, gradients(Call(name, "cpu", seed)), rtol=1e-4, atol=1e-4)


@needs_gpu
def test_a_device_assertion_names_its_cause(device):
    code = (
        "import torch, torch_detops; torch.set_default_device('cuda'); boxes = torch.ones(1, 1, 4);"
        "torch_detops.multibox_target(boxes, boxes, torch.tensor([[0]])); torch.cuda.synchronize()"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode
    assert "gt_labels must differ from background" in process.stdout + process.stderr


@pytest.mark.parametrize("name", FIXED_SHAPES)
def test_python_reads_no_values(device, name):
    """Meta tensors have none, and refuse to mix with the host's."""
    call = Call(name, "meta")
    results = gradients(call) if name in DIFFERENTIABLE else call.run()
    assert all(tensor.is_meta for tensor in tree_leaves(results))


def spread_out(tensor):
    """The same values, with the last row more than 2^31 elements from the first."""
    rows, row_size = len(tensor), tensor[0].numel()
    step = 2**31 // (rows - 1) + row_size
    size = ((rows - 1) * step + row_size) * tensor.element_size()
    if tensor.is_cuda:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 2 * size:
            pytest.skip("needs more GPU memory")
        memory = torch.empty(size, dtype=torch.uint8, device=tensor.device)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)  # touched pages only
    strides = (step, *tensor.contiguous().stride()[1:])
    return memory.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith(("tree", "curves"))])
def test_offsets_past_32_bits(device, name):
    call = Call(name, device)
    compact = call.inputs
    for chosen in call.tensors():
        call.inputs = tree_map_only(
            torch.Tensor, lambda t, chosen=chosen: spread_out(t) if t is chosen else t, compact
        )
        call.check(call.run())
        call.inputs = compact
