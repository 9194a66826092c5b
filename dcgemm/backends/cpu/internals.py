"""Every use of an interface that Numba does not document. tests/backends/test_internals.py covers each."""

from typing import Any

from numba.core import cgutils
from numba.core.registry import cpu_target

__all__ = ["cgutils", "code_target", "enable_caching", "prefer_vector_width"]


def code_target() -> tuple[str, str, str]:
    """Give the triple, the processor and the features that Numba compiles for."""
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, cpu, features


def prefer_vector_width(function: Any, bits: int) -> None:
    """Let LLVM vectorise a function's loops this wide. llvmlite's own `add` refuses the attribute."""
    set.add(function.attributes, f'"prefer-vector-width"="{bits}"')


def enable_caching(dispatcher: Any) -> None:
    """Do what `cache=True` does, after the decorator. Raises RuntimeError if no folder is writable."""
    dispatcher.enable_caching()
