"""The stand-in for CuPy. Tests of right answers run on a real GPU too, which keeps it honest."""

import subprocess
import sys

import numpy as np
import pytest

from ssdserve.gpu.kernels import Program
from ssdserve.gpu.structs import CStruct

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.kernels
emulated = pytest.mark.skipif("emulated" not in cupy.__version__, reason="tests the emulator only")

SOURCE = r"""
#include <cuda_fp16.h>
#define KERNEL extern "C" __global__ void __launch_bounds__(128)
struct Line { float slope; int offset; };

KERNEL reverse_blocks(int* values, int live) {
  extern __shared__ __align__(16) int staged[];
  __shared__ int total;
  const int t = threadIdx.x;
  if (t >= live) return;
  if (t == 0) total = 0;
  staged[t] = values[blockIdx.x * live + t];
  __syncthreads();
  atomicAdd(&total, staged[t]);
  const int odd = __syncthreads_count(staged[t] & 1);
  values[blockIdx.x * live + t] = staged[live - 1 - t] + total * odd;
}
KERNEL warp(const unsigned* in, unsigned* out) {
  const unsigned t = threadIdx.x, v = in[t];
  out[t] = __shfl_up_sync(~0u, v, 3, 8);
  out[32 + t] = __shfl_down_sync(~0u, v, 5);
  out[64 + t] = __ballot_sync(~0u, v & 1);
  out[96 + t] = __match_any_sync(~0u, v % 3);
  if (t < 16) out[128 + t] = __shfl_xor_sync(0xFFFF, v, 1);
  else out[128 + t] = __shfl_sync(0xFFFF0000, v, 20);
}
KERNEL words(const unsigned* in, unsigned* out) {
  const unsigned t = threadIdx.x, a = in[t], b = in[32 + t];
  out[t] = __byte_perm(a, b, 0x4703);
  out[32 + t] = __funnelshift_l(a, b, t);
  out[64 + t] = __dp4a(a, b, 7u);
  out[96 + t] = __vsubus4(a, b);
  out[128 + t] = __brev(a);
}
KERNEL halves(half2* values, Line line) {
  half2& pair = values[threadIdx.x];
  pair = __hfma2(pair, __float2half2_rn(line.slope), __half2half2(__int2half_rn(line.offset)));
}
KERNEL add(int* value, int amount) { *value += amount; }
KERNEL twice(float* values, half* halves) { *values *= 2, *halves += *halves; }
KERNEL racy(int* out) {
  __shared__ int value;
  if (threadIdx.x == 0) value = 5;
  out[threadIdx.x] = value;
}
KERNEL fault(char* bytes, int kind) {
  extern __shared__ int staged[];
  __shared__ int table[4];
  if (kind == 0) *reinterpret_cast<float4*>(bytes + 8) = make_float4(0, 0, 0, 0);
  if (kind == 1) bytes[256] = 0;
  if (kind == 2) threadIdx.x ? __syncwarp() : __syncthreads();
  if (kind == 3) staged[4] = 0;
  if (kind == 4) *bytes = table[kind];
  if (kind == 5) *bytes = 1 << (kind + 27);
}
"""


@pytest.fixture(scope="module")
def kernel():
    return cupy.RawModule(code=SOURCE, options=("--std=c++17",)).get_function


@pytest.fixture(params=["0", "1"], ids=["forwards", "backwards"])
def either_order(request, monkeypatch):
    monkeypatch.setenv("SSDSERVE_EMULATOR_REVERSE", request.param)


def test_barriers_and_shared_memory_with_exited_threads(kernel, either_order):
    values = np.random.default_rng(0).integers(100, size=(3, 70), dtype=np.int32)
    device = cupy.asarray(values)
    kernel("reverse_blocks")((3,), (128,), (device, np.int32(70)), shared_mem=280)
    extra = values.sum(1) * (values & 1).sum(1)
    np.testing.assert_array_equal(device.get(), values[:, ::-1] + extra[:, None])


def test_warp_intrinsics(kernel, either_order):
    values = np.random.default_rng(1).integers(1000, size=32, dtype=np.uint32)
    out = cupy.empty((5, 32), np.uint32)
    kernel("warp")((1,), (32,), (cupy.asarray(values), out))
    lane = np.arange(32)
    expected = [
        values[np.where(lane % 8 < 3, lane, lane - 3)],
        values[np.where(lane > 26, lane, lane + 5)],
        np.full(32, (values & 1) @ (1 << lane)),
        (values[:, None] % 3 == values % 3) @ (1 << lane),
        values[np.where(lane < 16, lane ^ 1, 20)],
    ]
    np.testing.assert_array_equal(out.get(), expected)


def test_word_intrinsics(kernel):
    words = np.random.default_rng(2).integers(2**32, size=(2, 32), dtype=np.uint32)
    out = cupy.empty((5, 32), np.uint32)
    kernel("words")((1,), (32,), (cupy.asarray(words), out))
    a, b = words.view(np.uint8).reshape(2, 32, 4).astype(np.int64)
    weights = 256 ** np.arange(4)
    expected = [
        np.hstack([a, b])[:, [3, 0, 7, 4]] @ weights,
        [
            (high << 32 | low) << t >> 32 & 2**32 - 1
            for t, (low, high) in enumerate(words.T.tolist())
        ],
        (a * b).sum(1) + 7,
        np.maximum(a - b, 0) @ weights,
        [int(f"{word:032b}"[::-1], 2) for word in words[0]],
    ]
    np.testing.assert_array_equal(out.get(), expected)


def test_half_arithmetic_and_a_struct_by_value(kernel):
    values = np.random.default_rng(3).normal(size=256).astype(np.float16)
    device = cupy.asarray(values)
    kernel("halves")((1,), (128,), (device, np.array([(1.375, 3)], "f4,i4")))
    np.testing.assert_array_equal(device.get(), (values.astype(float) * 1.375 + 3).astype("f2"))


def test_subnormal_floats_are_flushed_but_subnormal_halves_are_not(kernel):
    single, half = cupy.asarray(np.float32([1e-40])), cupy.asarray(np.float16([2**-24]))
    kernel("twice")((1,), (1,), (single, half))
    assert (single.item(), half.item()) == (0, 2**-23)
    assert np.float32(1e-40) * 2 > 0


def test_a_graph_replays_the_work_of_forked_streams(kernel):
    value = cupy.zeros(1, np.int32)
    cupy.cuda.Device().synchronize()
    add = kernel("add")
    main, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    main.begin_capture()
    with main:
        add((1,), (1,), (value, np.int32(1)))
    side.wait_event(main.record())
    with side:
        add((1,), (1,), (value, np.int32(10)))
    main.wait_event(side.record())
    graph = main.end_capture()
    assert value.item() == 0
    graph.launch(main)
    graph.launch(main)
    main.synchronize()
    assert value.item() == 22


@emulated
def test_reverse_order_exposes_a_missing_barrier(kernel, monkeypatch):
    out = cupy.empty(2, np.int32)
    for reverse, expected in [("0", [5, 5]), ("1", [5, 0x7F7F7F7F])]:
        monkeypatch.setenv("SSDSERVE_EMULATOR_REVERSE", reverse)
        kernel("racy")((1,), (2,), (out,))
        assert out.tolist() == expected


@emulated
@pytest.mark.parametrize(
    ("kind", "message"),
    list(enumerate(["misaligned", "illegal memory", "deadlock", "write past", "index", "shift"])),
)
def test_faults_are_exceptions(kernel, kind, message):
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=message):
        kernel("fault")((1,), (32,), (cupy.empty(256, np.uint8), np.int32(kind)), shared_mem=16)


@emulated
@pytest.mark.parametrize(
    ("grid", "block", "arguments", "shared", "message"),
    [
        (1, 1, (0,), 0, "takes 2 arguments"),
        (1, 1, (0, 1), 0, "argument 1 is int64"),
        (1, 1, (0, np.float32(1)), 0, "argument 1 is float32"),
        (0, 1, (0, np.int32(1)), 0, "out of range"),
        (1, 129, (0, np.int32(1)), 0, "over 128 threads"),
        (1, 1, (0, np.int32(1)), 50_000, "dynamic shared memory"),
    ],
)
def test_bad_launches_are_refused(kernel, grid, block, arguments, shared, message):
    with pytest.raises((TypeError, cupy.cuda.driver.CUDADriverError), match=message):
        kernel("add")((grid,), (block,), arguments, shared_mem=shared)


@pytest.fixture
def summing(tmp_path):
    path = tmp_path / "sum.cu"
    path.write_text("""extern "C" __global__ void __launch_bounds__(1)
        sum(long long* out, long long wide, int narrow, Pair packed, Pair array) {
      extern __shared__ int staged[];
      staged[15000] = narrow;
      out[blockIdx.y] = wide + staged[15000] + packed.second + array.second;
    }""")
    return Program(path, [CStruct("Pair", first="u1", second="i8")])


def test_a_program_passes_every_kind_of_argument(summing):
    (pair,), out, stream = summing.structs, cupy.zeros(2, "i8"), cupy.cuda.Stream()
    arguments = out, -(1 << 40), np.int32(-3), pair.pack(9, 20), np.array([(9, 500)], pair.dtype)
    summing.launch("sum", (1, 2), 1, *arguments, stream=stream, shared_bytes=61_000)
    assert out.get(stream).tolist() == [517 - (1 << 40)] * 2


@emulated
@pytest.mark.parametrize("rest", [(np.int32(0), bytes(16)), (0, bytes(16), bytes(16))])
def test_a_programs_wrong_arguments_are_refused(summing, rest):
    with pytest.raises(TypeError, match=r"takes arguments of \[8, 8, 4, 16, 16\] bytes"):
        summing.launch("sum", 1, 1, 0, 0, *rest, stream=cupy.cuda.Stream())


def test_a_device_array_is_not_a_numpy_array():
    device = cupy.asarray(np.arange(24).reshape(2, 3, 4))
    assert device.transpose(2, 0, 1)[1].data.ptr == device.data.ptr + 8
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(device)


def test_a_child_process_can_run_kernels(kernel_environment):
    code = f"""
import cupy, numpy
value = cupy.zeros(1, "int32")
module = cupy.RawModule(code={SOURCE!r}, options=("--std=c++17",))
module.get_function("add")((1,), (1,), (value, numpy.int32(4)))
print(value.item())"""
    assert subprocess.check_output([sys.executable, "-c", code], env=kernel_environment) == b"4\n"


@emulated
def test_children_have_the_emulator_only_when_given_it(kernel_environment):
    code = "import importlib.util as u; print(u.find_spec('cupy'))"
    for environment, expected in [(None, False), (kernel_environment, True)]:
        found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        assert ("tests/emulator" in found) == expected
