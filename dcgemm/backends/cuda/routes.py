"""The ways in which a GPU can multiply two blocks."""

from enum import Enum


class Route(Enum):
    CUBLAS = "cuBLAS"
    SPLIT = "4M in split fp16"
    FAST = "4M in fp16"
    CUBLAS_3M = "3M in cuBLAS"
    SPLIT_3M = "3M in split fp16"

    @property
    def on_tensor_cores(self) -> bool:
        return self not in (Route.CUBLAS, Route.CUBLAS_3M)

    @property
    def is_3m(self) -> bool:
        return self in (Route.CUBLAS_3M, Route.SPLIT_3M)
