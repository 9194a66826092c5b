"""The vector unit that Numba compiles for."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from dcgemm.backends.cpu.internals import code_target


@dataclass(frozen=True, order=True)
class Target:
    vector_bytes: int
    registers: int
    cache_bytes: int  # of packed B to keep in L2: about half of what processors of this kind have
    clock: float  # Hz, typical under this load: the planner's estimate of speed
    name: str


AVX512 = Target(64, 32, 512 << 10, 2.2e9, "AVX-512")
AVX2 = Target(32, 16, 256 << 10, 2.9e9, "AVX2")
NEON = Target(16, 32, 512 << 10, 2.9e9, "NEON")
SSE2 = Target(16, 16, 128 << 10, 1.5e9, "SSE2")


@functools.cache
def host_target() -> Target:
    """See which registers LLVM uses for a wide vector.

    A list of features would miss those that a CPU's name implies, as under NUMBA_CPU_NAME=haswell.
    """
    if code_target()[0].startswith(("aarch64", "arm64")):
        return NEON
    assembly = assembly_of("fmul <16 x float>")
    return AVX512 if "zmm" in assembly else AVX2 if "ymm" in assembly else SSE2


def assembly_of(operation: str) -> str:
    """Compile one instruction of LLVM, given with its type, for Numba's target."""
    (triple, cpu, features), kind = code_target(), operation.partition(" ")[2]
    body = f"%x = load {kind}, ptr %p\n%y = {operation} %x, %x\nstore {kind} %y, ptr %p\nret void"
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    return str(machine.emit_assembly(llvm.parse_assembly(f"define void @f(ptr %p) {{\n{body}\n}}")))
