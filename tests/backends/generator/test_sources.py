"""What can be seen without running a kernel."""

from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.generator import Cuda, Generator, OpenCL, Target, pitched
from crosstie.backends.generator.glsl import Glsl
from crosstie.core.contract.capabilities import Capabilities, Refusal
from crosstie.core.contract.device import DeviceInfo, KernelDevice
from crosstie.core.contract.host_memory import HostMemory
from crosstie.core.graph import Node, Storage, View
from crosstie.core.graph.dtypes import IQ4_XS, Q4_K, Q6_K, Q8_0
from crosstie.core.ops import Copy
from tests.backends.generator.weights import random_weights

NVIDIA = Target(OpenCL(ptx=True), subgroup=32, shared_bytes=48 << 10, units=132, integer_dot=True)


class Planner(HostMemory, KernelDevice):
    """A device that plans for a target but runs nothing."""

    capabilities = Capabilities(strided_copy=True)

    def __init__(self, target):
        super().__init__("planner", 0, DeviceInfo("plans only", 1 << 40))
        self.generator = Generator(self, target)
        self.rules = self.generator.rules

    def kernels(self, node):
        return (
            [name for name in found if name != "pitched"]
            if isinstance(found := self.generator.kernels(node), list)
            else found
        )

    def layout(self, node, index):
        return self.generator.layout(node, index)

    def bind(self, node, partition):
        raise NotImplementedError

    def kernels_of(self, function, *shapes):
        plan = ct.jit(function, self, strict=True, certified=False).plan(*(np.zeros(s, np.float32) for s in shapes))
        return {launch.kernel for node in plan.graph.nodes for launch in self.generator.launches(node)}


def layers(count, dtypes=(Q4_K, Q6_K)):
    weights = [[random_weights(dtype, 256, 256, seed) for dtype in dtypes] for seed in range(count)]
    norm = ct.constant(np.ones(256, np.float32))

    def run(x):
        for layer in weights:
            for weight in layer:
                x = x + ct.linear(ct.rms_norm(x, norm), weight)
        return x

    return run


def copy(shape, source_strides, target_strides):
    views = [View(Storage(1 << 40), ct.f32, shape, strides) for strides in (source_strides, target_strides)]
    return Node(Copy(), (views[0],), (views[1],), kernel="generic")


def test_like_layers_share_their_kernels():
    device = Planner(NVIDIA)
    assert device.kernels_of(layers(3), (1, 256)) == device.kernels_of(layers(1), (1, 256))


def test_generic_kernels_do_not_depend_on_sizes():
    def function(x):
        return ct.softmax(x) + 1, ct.sum(x, axis=-1), x @ x.T

    device = Planner(NVIDIA)
    assert device.kernels_of(function, (3, 100)) == device.kernels_of(function, (7, 132))


@pytest.mark.parametrize(
    ("shape", "source", "target", "expected"),
    [
        ((4, 64), (256, 4), (640, 4), (4, 256, 256, 640)),
        ((2, 3, 4, 8), (384, 128, 32, 4), (768, 256, 32, 4), (6, 128, 128, 256)),
        ((4, 1), (4, 4), (32, 4), (4, 4, 4, 32)),
        ((4, 8), (32, 4), (32, 4), (1, 128, 128, 128)),
        ((4, 3), (4, 16), (32, 4), None),
        ((4, 8), (0, 4), (32, 4), None),
        ((4, 8), (-32, 4), (32, 4), None),
        ((2, 3, 8), (96, 32, 4), (400, 64, 4), None),
    ],
)
def test_pitched_blocks_are_recognised_after_merging_axes(shape, source, target, expected):
    assert pitched(copy(shape, source, target)) == expected


def test_far_elements_get_wide_indices_or_a_refusal():
    near, far = (copy((2,), (stride,), (4,)) for stride in (1 << 31, 1 << 33))
    generator = Planner(NVIDIA).generator
    assert [generator.launches(node)[0].kernel.wide for node in (near, far)] == [False, True]
    assert isinstance(Planner(Target(Glsl())).generator.kernels(far), Refusal)


@pytest.mark.slow
def test_nvidia_kernels_compile():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    device, table = Planner(replace(NVIDIA, dialect=Cuda(matrices=True))), random_weights(Q4_K, 4, 256)

    def sampling(x):
        ids = ct.top_k(x, 1)[1]
        return (
            ct.top_k(x, 40),
            ct.top_k(x, 300),
            ct.cumulative_sum(ct.softmax(x), axis=-1),
            ct.embed(table, ids),
            x @ x.T,
        )

    kernels = device.kernels_of(sampling, (2, 20_000))
    for rows in (1, 3, 256):
        kernels |= device.kernels_of(layers(1, (Q4_K, Q8_0, IQ4_XS, ct.bf16, ct.f32)), (rows, 256))
    _, program = nvrtc.nvrtcCreateProgram(device.generator.unit(kernels).encode(), b"unit.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_80"])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, "\n".join(
        line for line in log.decode().splitlines() if "error" in line
    )
