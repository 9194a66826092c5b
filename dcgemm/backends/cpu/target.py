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

_WIDE_SQUARE = """
define void @square(ptr %p) {
  %x = load <16 x float>, ptr %p
  %y = fmul <16 x float> %x, %x
  store <16 x float> %y, ptr %p
  ret void
}
"""


@functools.cache
def host_target() -> Target:
    """See which registers LLVM uses for a wide vector.

    A list of features would miss those that a CPU's name implies, as under NUMBA_CPU_NAME=haswell.
    """
    triple, cpu, features = code_target()
    if triple.startswith(("aarch64", "arm64")):
        return NEON
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    assembly = machine.emit_assembly(llvm.parse_assembly(_WIDE_SQUARE))
    return AVX512 if "zmm" in assembly else AVX2 if "ymm" in assembly else SSE2
