"""The tensor-core instructions, by the type that they multiply and the architecture.

The kernels see only two operations, which ptx.cuh builds from the macros written here. In both, a
row of either operand is 32 bytes deep, whatever its type.
"""

from typing import Literal, NamedTuple

from ssdserve.models.engines.fused.kernel.formula_code import Macros

Operands = Literal["fp16", "int8"]  # in int8, activations are unsigned and weights signed


class Instruction(NamedTuple):
    operands: Operands
    capabilities: range
    rows: int  # 64 are shared among the four warps of a warpgroup
    depth_bytes: int
    ptx: str


_TURING, _AMPERE_ON, _HOPPER = range(75, 80), range(80, 1000), range(90, 91)
_MMA, _WGMMA = "mma.sync.aligned", "wgmma.mma_async.sync.aligned"
INSTRUCTIONS = (
    Instruction("fp16", _TURING, 16, 16, f"{_MMA}.m16n8k8.row.col.f32.f16.f16.f32"),
    Instruction("fp16", _AMPERE_ON, 16, 32, f"{_MMA}.m16n8k16.row.col.f32.f16.f16.f32"),
    Instruction("fp16", _HOPPER, 64, 32, f"{_WGMMA}.m64n#k16.f32.f16.f16 @, 1, 1, 1, 0, 0"),
    Instruction("int8", _TURING, 8, 16, f"{_MMA}.m8n8k16.row.col.s32.u8.s8.s32"),
    Instruction("int8", _AMPERE_ON, 16, 32, f"{_MMA}.m16n8k32.row.col.s32.u8.s8.s32"),
    Instruction("int8", _HOPPER, 64, 32, f"{_WGMMA}.m64n#k32.s32.u8.s8 @, 1"),
)  # In a warpgroup's, # stands for the number of columns and @ for the operands.
_SUMS = {"fp16": ("float", "+f"), "int8": ("int", "+r")}  # their type, and its constraint in asm


def find_instruction(operands: Operands, capability: int, warpgroup: bool) -> Instruction | None:
    for each in INSTRUCTIONS:
        kind = each.operands, each.rows == 64
        if kind == (operands, warpgroup) and capability in each.capabilities:
            return each
    return None


def warp_macros(operands: Operands, capability: int) -> Macros:
    """For multiply_add(), which takes several instructions where they are smaller than it is."""
    instruction = find_instruction(operands, capability, warpgroup=False)
    assert instruction
    tall, deep = instruction.rows // 8, instruction.depth_bytes // 16
    lines = []
    for k in range(0, 2, deep):  # the operands are 4 sums, 4 registers of a, and 2 of b
        for m in range(0, 2, tall):
            sums = _registers(2 * m, 2 * tall)
            a, b = _registers(4 + 2 * k + m, tall * deep), _registers(8 + k, deep)
            lines.append(f"{instruction.ptx} {sums}, {a}, {b}, {sums};")
    kind, constraint = _SUMS[operands]
    return {"SUM": kind, "MMA": f'"{" ".join(lines)}"', "MMA_SUM": f'"{constraint}"'}


def warpgroup_macros(operands: Operands, capability: int, columns: int) -> Macros:
    """For start_product(). The instruction names every register, which no C++ loop can spell."""
    instruction = find_instruction(operands, capability, warpgroup=True)
    assert instruction
    count, (kind, constraint) = columns // 2, _SUMS[operands]
    registers = f"{_registers(0, count)}, %{count}, %{count + 1}"
    return {
        "SUM": kind,
        "WGMMA": f'"{instruction.ptx.replace("#", str(columns)).replace("@", registers)};"',
        "WGMMA_SUMS": ", ".join(f'"{constraint}"(sums[{i // 4}][{i % 4}])' for i in range(count)),
    }


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{index}" for index in range(first, first + count)) + "}"
