"""The interfaces of Numba that it does not document. A failure here means that Numba has changed one."""

import ast
import re
from pathlib import Path

import llvmlite.binding as llvm
import numba
from llvmlite import ir

from dcgemm.backends.cpu import internals
from tests.io.test_internals import PACKAGE, modules_with


def test_one_module_imports_numbas_core():
    def is_private(node):
        return isinstance(node, ast.Import | ast.ImportFrom) and "numba.core" in ast.unparse(node)

    assert modules_with(is_private) == {Path(internals.__file__)}


def test_the_code_generation_helpers_that_the_kernels_use_exist():
    used = {
        name for file in PACKAGE.rglob("*.py") for name in re.findall(r"cgutils\.(\w+)", file.read_text())
    }
    assert used
    assert used <= set(dir(internals.cgutils))


def test_llvm_takes_the_code_target():
    triple, cpu, features = internals.code_target()
    assert llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features).triple == triple


def test_a_function_takes_a_preferred_vector_width():
    function = ir.Function(module := ir.Module(), ir.FunctionType(ir.VoidType(), []), "f")
    ir.IRBuilder(function.append_basic_block()).ret_void()
    internals.prefer_vector_width(function, 512)
    assert '"prefer-vector-width"="512"' in str(llvm.parse_assembly(str(module)))


def test_caching_can_be_enabled_after_the_decorator():
    kernel = numba.njit(lambda: 1)
    assert kernel.stats.cache_path is None
    internals.enable_caching(kernel)
    assert kernel.stats.cache_path
