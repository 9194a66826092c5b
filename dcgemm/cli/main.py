"""Parses the command line. Nothing heavy is imported until a command runs, so that `--help` is quick."""

import argparse
import contextlib
import importlib
import itertools
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from dcgemm.cli import workflow
from dcgemm.core.options import Options, count, integers, names, size_in_bytes
from dcgemm.errors import DcgemmError, InputError
from dcgemm.version import __version__
from dcgemm.view_flags import FLAGS, axis_from

_CONVERT_OPTIONS = "memory chunks shards compressors dims attrs overwrite missing progress storage_options"
_PRODUCTS = (
    "gemm",
    "herk",
    "hemm",
    "symm",
    "quadform",
    "transpose",
    "series",
    "dot",
    "cov",
    "cholesky",
    "solve",
)
# How the flags end whose values may begin with a minus.
_SIGNED = "--alpha --beta --shape --functions --site -centre -axes -slice -split -merge -join -width"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(list(_joined(sys.argv[1:] if argv is None else argv))))
    name, verbose = arguments.pop("command"), arguments.pop("verbose")
    if name in (*_PRODUCTS, "einsum", "svd"):
        name, arguments["operation"] = "product" if name in _PRODUCTS else "algebra", name
    return exit_status(partial(_run, name, arguments), verbose)


def _run(name: str, arguments: dict[str, Any]) -> None:
    began = time.time()
    try:
        importlib.import_module(f"dcgemm.cli.{name}").run(**arguments)
    except InputError as error:
        if report := arguments.get("report"):  # it may have been refused before it had a job
            from dcgemm.dashboard.monitor import cause_of
            from dcgemm.dashboard.report_file import report_refusal

            operation = arguments.get("operation") or arguments.get("workflow") or name
            report_refusal(os.path.expanduser(report), operation, cause_of(error), began)
        raise


def exit_status(command: Callable[[], object], verbose: bool = False) -> int:
    """0 done, 1 the run or its check failed, 2 bad input, or 128 plus the signal that stopped it."""
    from dcgemm.cli.logs import logging_to_stderr

    try:
        with _stopping_on_sigterm(), logging_to_stderr(verbose):
            command()
    except DcgemmError as error:
        print(f"dcgemm: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        print("dcgemm: interrupted", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    return 0


class _Terminated(KeyboardInterrupt):
    """A batch system's request to stop, which unwinds a run as Ctrl-C does."""


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise _Terminated

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a flag added later would break scripts that rely on them.
    parser = argparse.ArgumentParser(
        prog="dcgemm",
        description="Multiply complex matrices that are too large for memory.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"dcgemm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, *positionals: tuple[str, str], under: Any = commands
    ) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = under.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        for positional, text in positionals:
            sub.add_argument(positional, metavar=positional.upper(), help=text)
        sub.add_argument("--json", dest="as_json", action="store_true", help="print the outcome as JSON")
        sub.add_argument("--verbose", action="store_true", help="log the plan, the phases and the progress")
        return sub

    operand, out = (
        "a Zarr array, .npy file, FILE.h5/DATASET or recording",
        ("out", "the Zarr array to create"),
    )
    factors = ("a", operand), ("b", operand)
    gemm = command("gemm", "compute alpha*op(A)*op(B) + beta*C", *factors, out)
    verify = command("verify", "check a stored product with random probes", *factors, ("result", operand))
    herk = command("herk", "compute alpha*op(A)*op(A)^H + beta*C, a Hermitian matrix", factors[0], out)
    hemm = command("hemm", "compute alpha*A*B + beta*C from one triangle of a Hermitian A", *factors, out)
    symm = command("symm", "the same for a symmetric A", *factors, out)
    for product, flag in [*itertools.product((gemm, verify), ("--op-a", "--op-b")), (herk, "--op")]:
        product.add_argument(flag, default="N", metavar="OP", help="N, T, or C (conjugate transpose)")
    herk.add_argument("--uplo", default="full", metavar="PART", help="full, or L or U to write one triangle")
    for product in (hemm, symm):
        product.add_argument("--uplo", default="L", metavar="PART", help="the triangle to read: L or U")
        product.add_argument("--side", default="L", metavar="SIDE", help="L for A*B, or R for B*A")
    for product in (gemm, verify, herk, hemm, symm):
        _add_scalars(product)
        _add_options(product)
        _add_views(product, "ac" if product is herk else "abc")
    for product in (gemm, verify):
        product.add_argument("--reduce", metavar="KIND", help="power: write |C|^2 instead of C")
        product.add_argument("--integrate", metavar="N", help="and sum it over each N columns")

    quadform = command("quadform", "compute the diagonal of A*R*A^H", factors[0], ("r", operand), out)
    _add_options(quadform)
    _add_views(quadform, "ar")

    transpose = command("transpose", "permute an array's axes, keeping its type", factors[0], out)
    transpose.add_argument("--axes", metavar="N,N", help="their new order (default: reversed)")
    transpose.add_argument("--conjugate", action="store_true", help="negate the imaginary parts too")
    _add_options(transpose)
    _add_views(transpose, "a")

    series = command("series", "evaluate several functions of each element", ("x", operand), out)
    series.add_argument(
        "--functions",
        type=_typed(_functions),
        required=True,
        metavar="LIST",
        help="such as 'sin 1,0,-0.5'",
    )
    _add_options(series)
    _add_views(series, "x")

    einsum = command("einsum", "sum a product over axes", ("subscripts", "as in NumPy, such as ij,jk->ik"))
    einsum.add_argument("operands", nargs="+", metavar="OPERAND", help=operand)
    einsum.add_argument("out", metavar="OUT", help=out[1])
    einsum.add_argument(
        "--conjugate", type=_typed(integers), default=(), metavar="N,N", help="these operands, from 0"
    )
    dot = command(
        "dot", "multiply and sum over axes that are paired by name", ("x", operand), ("y", operand), out
    )
    dot.add_argument("--dim", type=_typed(names), metavar="NAME,NAME", help="default: those that both have")
    cov = command("cov", "estimate the covariance of variables", ("x", operand), out)
    cov.add_argument(
        "--dim", type=axis_from, default=-1, metavar="AXIS", help="of the samples (default: the last)"
    )
    cov.add_argument("--ddof", default=1, metavar="N", help="default: 1")
    cov.add_argument("--normalise", action="store_true", help="give the correlation coefficients")
    svd = command(
        "svd",
        "find the leading singular values and vectors",
        ("x", operand),
        ("k", "how many"),
        ("out", "the Zarr group to create"),
    )
    svd.add_argument("--dim", type=axis_from, metavar="AXIS", help="of the rows (default: the first)")
    svd.add_argument("--center", action="store_true", help="subtract each column's mean")
    svd.add_argument("--weights", metavar="PATH", help="a factor for each column")
    svd.add_argument("--iterations", default=2, metavar="N", help="default: 2")
    svd.add_argument("--seed", default=0, metavar="N", help="default: 0")
    cholesky = command("cholesky", "factor positive definite matrices", factors[0], out)
    cholesky.add_argument("--uplo", default="L", metavar="PART", help="the triangle to read and give: L or U")
    solve = command("solve", "solve op(A)*X = B", *factors, out)
    solve.add_argument("--assume-a", required=True, metavar="KIND", help="pos, lower or upper")
    solve.add_argument("--op", default="N", metavar="OP", help="N, T, or C (conjugate transpose)")
    for algebra, viewed in (einsum, ""), (dot, "xy"), (cov, "x"), (svd, "x"), (cholesky, "a"), (solve, "ab"):
        _add_options(algebra, workflow.OPTIONS if algebra is svd else None)
        _add_views(algebra, viewed)

    plan = command("plan", "plan a product from its sizes, to choose a cluster for it")
    plan.add_argument("--shape", type=_typed(count), nargs=3, required=True, metavar=("M", "N", "K"))
    plan.add_argument("--batch", type=_typed(count), metavar="B", help="the number of such products")
    plan.add_argument("--workers", type=_typed(count), default=1, metavar="W", help="default: 1")
    plan.add_argument("--threads", type=_typed(count), metavar="T", help="of each; default: our cores")
    plan.add_argument("--memory", type=_typed(size_in_bytes), required=True, metavar="SIZE", help="of each")
    plan.add_argument("--dtype", default="complex64", metavar="TYPE", help="default: complex64")
    plan.add_argument(
        "--chunk", type=_typed(count), default=1024, metavar="N", help="inputs have N x N chunks"
    )
    device = plan.add_mutually_exclusive_group()
    device.add_argument("--gflops", type=_typed(_rate), metavar="RATE", help="of one core, if you know it")
    device.add_argument(
        "--device-memory", type=_typed(size_in_bytes), metavar="SIZE", help="plan for an H100 in each worker"
    )

    info = command(
        "info", "show an array's shape, chunks and progress, and how it was made", ("path", operand)
    )
    _add_options(info, "storage_options")
    _add_views(info, ["path"])

    convert = command(
        "convert", "copy an operand, or a .npz, .mtx or raw file, to Zarr", ("source", operand), out
    )
    convert.add_argument("--dtype", metavar="TYPE", help="of raw binary, such as complex64 or '>c16'")
    convert.add_argument("--shape", type=_typed(integers), nargs="+", metavar="N", help="one may be -1")
    convert.add_argument("--offset", type=int, default=0, metavar="BYTES", help="a header to skip")
    convert.add_argument("--order", type=str.upper, choices="CF", default="C", help="F is column-major")
    _add_options(convert, _CONVERT_OPTIONS)
    _add_views(convert, ["source"])

    profile = command(
        "profile",
        "time the CPU and the GPU, to see when a GPU pays",
        ("folder", "for a table, JSON and a plot"),
    )
    profile.add_argument("--largest", type=_typed(count), default=8192, metavar="N", help="default: 8192")
    profile.add_argument("--dtype", default="complex64", metavar="TYPE", help="default: complex64")
    _add_options(profile, "threads precision")

    doctor = command("doctor", "show what each worker has, and how fast it reads and writes a store")
    doctor.add_argument("path", nargs="?", metavar="PATH", help="a folder or URL to try, or an array to read")
    doctor.add_argument("--workers", type=_typed(count), default=1, metavar="N", help="wait for this many")
    doctor.add_argument("--timeout", default=30, metavar="SECONDS", help="of each wait; default: 30")
    _add_options(doctor, "client scheduler_file threads storage_options")

    demo = command("demo", "make two matrices, multiply them out of core, and check the result")
    demo.add_argument("--size", type=_typed(count), default=4096, metavar="N", help="default: 4096")
    _add_options(demo, "memory threads progress")

    workflows = commands.add_parser("workflow", help="run a whole job: correlate, beamform, image or coils")
    kinds = workflows.add_subparsers(dest="workflow", required=True, metavar="NAME")
    for name, (summary, data, flags) in workflow.WORKFLOWS.items():
        workflow.add_arguments(job := command(name, summary, under=kinds), data, flags)
        _add_options(job, workflow.OPTIONS)
    return parser


def _add_scalars(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--c", help="the matrix to add")
    parser.add_argument("--alpha", type=_typed(_number), default=1, metavar="Z", help="such as 0.7-0.9j")
    parser.add_argument("--beta", type=_typed(_number), metavar="Z", help="scales C")


def _add_views(parser: argparse.ArgumentParser, operands: Iterable[str]) -> None:
    for name in operands:
        group = parser.add_argument_group(f"view {name.upper()}, in this order")
        for flag, (metavar, text) in FLAGS.items():
            group.add_argument(f"--{name}-{flag}", metavar=metavar, help=text)


def _add_options(parser: argparse.ArgumentParser, only: str | None = None) -> None:
    """Flags pass their text on as it is: the options check it, as they do Python's keywords."""
    for option in fields(Options):
        if only is None or option.name in only.split():
            declared = option.metadata
            flag = "--" + (declared["flag"] or option.name).replace("_", "-")
            switch = argparse.BooleanOptionalAction if option.default is None else "store_true"
            kind = {"metavar": declared["metavar"]} if declared["metavar"] else {"action": switch}
            parser.add_argument(flag, dest=option.name, default=None, help=declared["help"], **kind)


def _number(text: str) -> complex:
    try:
        return complex(text.replace(" ", ""))
    except ValueError:
        raise ValueError("expected a number such as 2, 1e-3 or 0.7-0.9j") from None


def _functions(text: str) -> list[str | list[complex]]:
    """Names, and coefficients with commas between them."""
    words = re.sub(r"\s*,\s*", ",", text).split()
    return [word if word.isalpha() else list(map(_number, word.split(","))) for word in words]


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError("expected a positive number")
    return float(text)


def _typed(check: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return check(text)
        except (ValueError, OverflowError) as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return parse


def _joined(argv: Sequence[str]) -> Iterator[str]:
    """argparse would take the `-1j` of `--alpha -1j`, or the `-1,96` of `--shape -1,96`, for a flag."""
    words = list(argv)
    while words:
        word = words.pop(0)
        value = words[0] if words and word.startswith("--") and word.endswith(tuple(_SIGNED.split())) else ""
        looks_like_flag = value.startswith("-") and not value.startswith("--") and not value[1:].isdigit()
        yield f"{word}={words.pop(0)}" if looks_like_flag else word
