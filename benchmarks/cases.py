"""The one table of cases."""

import math
from dataclasses import dataclass, replace

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    name: str
    a: Shape
    a_chunks: Shape
    b: Shape
    b_chunks: Shape
    memory: str = "1GiB"
    zstd: bool = False
    dtype: str = "complex64"
    rechunk: bool = False  # whether dask.array may gain from blocks of about 2048²

    @property
    def flops(self) -> int:
        return 8 * math.prod(self.a) * self.b[-1]

    def shrunk(self, by: int) -> "Case":
        shapes = {name: getattr(self, name) for name in ("a", "a_chunks", "b", "b_chunks")}
        return replace(self, **{name: tuple(-(-n // by) for n in shape) for name, shape in shapes.items()})


def cube(m: int, n: int, k: int, chunk: int = 512, batch: int | None = None) -> Case:
    stack, one = ((batch,), (1,)) if batch else ((), ())
    chunks = (*one, chunk, chunk)
    return Case(" × ".join(map(str, (*stack, m, n, k))), (*stack, m, k), chunks, (*stack, k, n), chunks)


def _compressed(name: str, *shapes: Shape, rechunk: bool = True) -> Case:
    a, a_chunks, b, b_chunks = shapes
    return Case(name, a, a_chunks, b, b_chunks, "512MiB", zstd=True, rechunk=rechunk)


SQUARE = _compressed("square", (8192, 8192), (1024, 1024), (8192, 8192), (1024, 1024))
DEEP = _compressed("deep", (512, 262144), (512, 4096), (262144, 512), (4096, 512), rechunk=False)
FIVE = [
    SQUARE,
    DEEP,
    _compressed("small chunks", (4096, 4096), (256, 256), (4096, 4096), (256, 256)),
    _compressed("mismatched", (5000, 6000), (500, 6000), (6000, 4000), (700, 900)),
    _compressed("beams", (256, 256, 64), (16, 256, 64), (256, 64, 2048), (4, 64, 2048), rechunk=False),
]

# In chunks of about 8 MiB that split the batch or the longest axis. The beamformer's samples are complex64.
SHAPES = [
    Case("beamformer", (256, 256, 64), (64, 256, 64), (256, 64, 4096), (4, 64, 4096)),
    Case("coil compression", (6, 32), (6, 32), (32, 4_000_000), (32, 32768)),
    Case("awkward", (4097, 3001), (175, 3001), (3001, 1025), (512, 1025), dtype="complex128"),
    Case("tiny", (16384, 24, 24), (1820, 24, 24), (16384, 24, 64), (683, 24, 64)),
    Case("tiny, deeper", (16384, 24, 64), (683, 24, 64), (16384, 64, 24), (683, 64, 24)),
]

# The operand is A; B stands for its conjugate transpose, and is not stored.
HERMITIAN = [
    Case("dish-array correlator", (1024, 128, 8192), (1, 128, 8192), (1024, 8192, 128), ()),
    Case("radar covariance", (16384, 24, 64), (683, 24, 64), (16384, 64, 24), ()),
    Case("visibility simulation", (700, 200_000), (700, 1498), (200_000, 700), ()),
    Case("square", (4096, 4096), (512, 512), (4096, 4096), ()),
]
TRIANGLE = Case("triangle", (16384, 16384), (1024, 1024), (16384, 1), (16384, 1))

MANY_CORES = [
    cube(4096, 4096, 4096),
    cube(8192, 8192, 8192),
    cube(12000, 12000, 1024),
    cube(1024, 1024, 131072),
    cube(1024, 1024, 1024, batch=64),
]

SWEEP = [
    cube(4096, 4096, 4096),
    cube(6000, 6000, 6000),
    cube(8192, 8192, 8192),
    cube(4097, 4099, 4093),
    cube(16384, 2048, 2048),
    cube(2048, 16384, 2048),
    cube(2048, 2048, 32768),
    cube(1024, 1024, 131072),
    cube(12000, 12000, 1024),
    cube(3000, 7000, 5000),
    cube(1537, 9001, 6007),
    cube(1024, 1024, 1024, batch=64),
]
