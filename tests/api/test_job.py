"""`dcgemm.job`: steps that fill one group, under one lease."""

import json
import os
import re

import dask.array as da
import numpy as np
import pytest
import xarray
import zarr
from threadpoolctl import threadpool_info, threadpool_limits

import dcgemm
from tests import csr
from tests.clusters import started
from tests.mishaps import assert_does_not_open, before_writes, cut_off
from tests.oracle import assert_product, raises, random, snapshot, stored

X = random((3, 6, 200))


def inverse_root(r):
    values, vectors = np.linalg.eigh(r)
    return vectors / np.sqrt(values)[..., None, :] @ vectors.conj().mT


def whiten(x, out, key="v1", function=inverse_root, **options):
    with dcgemm.job(out, name="whiten", **options) as job:
        r = job.herk(x, "covariance")
        w = job.map(function, r, "weights", core=2, key=key)
        job.gemm(w, x, "white")
    return job


@pytest.fixture
def x(tmp_path):
    return stored(tmp_path / "x", X, chunks=(1, 6, 50), dimension_names=["range", "antenna", "pulse"])


@pytest.fixture(scope="module")
def client():
    with started(1) as client:
        yield client


def assert_white(job):
    white = job.group["white"][...].astype(complex)
    np.testing.assert_allclose(white @ white.conj().mT, np.broadcast_to(np.eye(6), (3, 6, 6)), atol=1e-5)


def test_steps_fill_a_group_that_xarray_opens(x, out):
    job = whiten(x, out, attrs={"band": 3})
    assert_white(job)
    assert list(job.reports) == list(job.plans) == ["covariance", "weights", "white"]
    dataset = xarray.open_zarr(out)
    assert (dataset["weights"].dims, dataset.attrs["band"]) == (("range", "antenna", "antenna_2"), 3)
    assert not list(out.rglob(".dcgemm"))


def test_the_same_program_twice_computes_nothing(x, out):
    whiten(x, out)
    before = snapshot(out)
    assert (whiten(x, out, function=lambda r: 1 / 0).reports, snapshot(out)) == ({}, before)
    assert list(whiten(x, out, overwrite=True).reports) == ["covariance", "weights", "white"]


def test_a_program_resumes_at_the_step_that_failed(x, out):
    with cut_off("/white/c/"):
        whiten(x, out)
    assert_does_not_open(out / "white")
    job = whiten(x, out)
    assert list(job.reports) == ["white"]
    assert_white(job)


def test_a_map_without_a_key_and_what_depends_on_it_are_computed_again(x, out):
    whiten(x, out, key=None, function=np.zeros_like)
    job = whiten(x, out, key=None)
    assert list(job.reports) == ["weights", "white"]
    assert_white(job)


def test_another_key_or_a_changed_input_needs_overwrite(x, out):
    whiten(x, out, function=np.zeros_like)
    before = snapshot(out)
    with raises(FileExistsError, "key has changed"):
        whiten(x, out, key="v2")
    x[0] = 2 * X[0]
    with raises(FileExistsError, "a has changed"):
        whiten(x, out)
    assert snapshot(out) == before
    assert_white(whiten(x, out, overwrite=True))


def test_overwrite_replaces_an_unfinished_job_whose_shapes_differ(x, out):
    with cut_off("/white/c/"):
        whiten(X[:2], out)
    assert_white(whiten(x, out, overwrite=True))


@pytest.mark.parametrize("stored_input", [True, False])
@pytest.mark.parametrize("read_again", [True, False])
def test_an_input_that_changes_between_steps_leaves_no_output(x, out, stored_input, read_again):
    x = x if stored_input else X.copy()

    def program():
        with dcgemm.job(out) as job:
            job.herk(x, "first")
            x[0] = 0
            job.herk(dcgemm.open(x)[:2] if read_again else X[0], "second", dims=[*"abc"][not read_again :])

    with raises(RuntimeError, "changed during the run"):
        program()
    assert [path.name for path in out.iterdir()] == ["zarr.json"]


def test_a_second_writer_is_refused_between_steps(x, out):
    with dcgemm.job(out, name="whiten") as job:
        job.herk(x, "covariance")
        with raises(FileExistsError, "another run"):
            whiten(x, out, overwrite=True)
        with raises(FileExistsError, "another run"):
            dcgemm.herk(X, out / "covariance", overwrite=True)
    assert_product(job.group["covariance"][...], X, X, op_b="C")


def test_every_operation_is_a_step(out):
    a, b, matrix = random((5, 5), seed=1), random((5, 4), seed=2), csr.matrix((5, 7), 20)
    calls = {
        "gemm": (a, b), "herk": (b,), "hemm": (a, b), "symm": (a, b), "quadform": (b.T, a),
        "series": (b, ["exp"]), "transpose": (b,),
    }  # fmt: skip
    with dcgemm.job(out, verify=True) as job:
        for name, arguments in calls.items():
            getattr(job, name)(*arguments, name)
        job.gemm(job.transpose(matrix, "sparse"), b, out="by_sparse")
    for name, arguments in calls.items():
        np.testing.assert_array_equal(job.group[name][...], getattr(dcgemm, name)(*arguments).array)
    assert [name for name, report in job.reports.items() if report.verification] == list(calls)[:4]
    assert_product(job.group["by_sparse"][...], matrix.toarray().T, b)


def test_work_arrays_are_removed_and_other_files_are_kept(x, out):
    for overwrite in (False, True):
        with dcgemm.job(out, overwrite=overwrite) as job:
            job.map(np.abs, job.herk(x, "work/r"), "level", key=1)
        (out / "level" / "notes.txt").write_text("mine") if overwrite else (out / "notes.txt").touch()
    assert sorted(path.name for path in out.iterdir()) == ["level", "notes.txt", "zarr.json"]


def test_a_dask_operand_is_computed_once_for_all_steps(out):
    calls = []
    lazy = da.from_array(X, -1).map_blocks(lambda block: calls.append(1) or block, meta=X[:0])
    assert_white(whiten(lazy, out))
    assert calls == [1]
    assert sorted(path.name for path in out.parent.iterdir()) == ["out"]


def test_a_map_runs_on_the_workers(client, out):
    with dcgemm.job(out, client=client) as job:
        pids = job.map(lambda x: np.full(x.shape[:-1], os.getpid()), X, "pids", core=1)
    assert set(np.unique(pids)) == set(client.run(os.getpid).values())


def test_a_map_broadcasts_several_operands_from_any_chunks(out, tmp_path):
    a, b = random((40, 7, 5, 5), seed=1), random((7, 5), "float32", seed=2)
    with dcgemm.job(out, threads=1) as job:
        operands = stored(tmp_path / "a", a, chunks=(40, 3, 2, 1)), b
        result = job.map(
            lambda a, b: (a @ b[..., None])[..., 0], operands, "y", core=(2, 1), chunks=(3, 2, 4)
        )
    assert_product(result.array[...][..., None], a, b[..., None])
    assert result.report.bytes_read < 2 * 40 * 9 * 6 * 5 * a.itemsize  # in whole chunks


def test_a_map_resumes_chunk_by_chunk(out):
    def call():
        with dcgemm.job(out, threads=1) as job:
            return job.map(np.negative, np.arange(40), "minus", key=1, chunks=2)

    with cut_off(r"/minus/c/1\d"):
        call()
    written = []
    with before_writes("/minus/c/", written.append):
        np.testing.assert_array_equal(call(), -np.arange(40))
    assert sorted(int(path.name) for path in written) == list(range(10, 20))


@pytest.mark.parametrize(
    ("function", "keywords", "error", "cause"),
    [
        (np.sum, {}, ValueError, "must begin with"),
        (lambda x: x, {"core": 4}, ValueError, "core=4"),
        (lambda x: x, {"dtype": "float32"}, ValueError, "gave complex64"),
        (lambda x: x, {"core": 1, "shape": (3, 6, 7)}, ValueError, "for a block of"),
        (lambda x: x, {"shape": (4, 6, 200)}, ValueError, "do not broadcast"),
        (np.ma.masked_invalid, {}, TypeError, "MaskedArray"),
        (lambda x: 1 / 0, {}, RuntimeError, "ZeroDivisionError"),
        ("abs", {}, TypeError, "cannot be called"),
        (np.abs, {"memory": "1GiB"}, TypeError, "not an option of one step"),
        (np.abs, {"verify": True}, ValueError, "cannot check a function"),
    ],
)
def test_a_bad_map_is_refused(out, function, keywords, error, cause):
    with raises(error, cause), dcgemm.job(out) as job:
        job.map(function, X, "y", **keywords)
    assert_does_not_open(out / "y")


@pytest.mark.parametrize(
    "name", [None, "", "a/b", "..", ".dcgemm", "work", "zarr.json", "work/../x", "twice"]
)
def test_a_bad_name_is_refused(out, name):
    with dcgemm.job(out) as job:
        job.herk(X, "twice")
        with raises(ValueError, "cannot name a step|named 'twice' already"):
            job.herk(X, name)


def test_a_step_outside_the_with_statement_is_refused(out):
    with raises(ValueError, "inside its `with`"):
        dcgemm.job(out).herk(X, "r")


def test_an_operand_inside_the_group_is_refused_unless_this_run_made_it(x, out):
    whiten(x, out)
    before = snapshot(out)
    with raises(ValueError, "overlaps a"), dcgemm.job(out, name="whiten", overwrite=True) as job:
        job.herk(out / "white", "covariance")
    assert snapshot(out) == before


def test_a_dry_run_plans_every_step_and_writes_nothing(x, out):
    job = whiten(x, out, dry_run=True)
    assert [plan.to_dict()["flops"] > 0 for plan in job.plans.values()] == [True, False, True]
    assert (job.reports, out.exists()) == ({}, False)


def test_run_names_the_least_budget_of_all_steps_before_it_writes(out):
    def call(memory):
        def program(job):
            r = job.herk(random((300, 4)), "r")
            job.map(np.linalg.eigvalsh, r, "values", core=2, key=1)

        with dcgemm.job(out, parameters={}, memory=memory) as job:
            job.run(program)

    with raises(ValueError, "The least that works") as refusal:
        call("7MiB")
    assert not out.exists()
    call(re.search(r'memory="(\w+)"', str(refusal.value))[1])
    assert zarr.open_array(out / "values").shape == (300,)


def test_a_declared_job_is_refused_or_returned_before_its_program_runs(x, out):
    def call(program, scale):
        with dcgemm.job(out, inputs={"x": x}, parameters={"scale": scale}) as job:
            job.run(program)
        return job

    call(lambda job: job.gemm(job.herk(x, "work/r", alpha=2), x, "y"), 2)
    assert list(call(pytest.fail, 2).group) == ["y"]
    with raises(FileExistsError, "scale was 2"):
        call(pytest.fail, 3)


def test_a_job_has_one_bar_and_one_page(x, out, tmp_path, capsys):
    job = whiten(x, out, progress=True, report=tmp_path / "run.html")
    assert capsys.readouterr().err.count("\n") == 1
    [shown] = json.loads(re.search(r'>(\{"version".*?)</script', (tmp_path / "run.html").read_text())[1])[
        "jobs"
    ]
    assert (shown["operation"], shown["state"], shown["out"]) == ("whiten", "finished", str(out))
    assert shown["flops_computed"] == shown["flops"] == sum(report.flops for report in job.reports.values())


def test_coordinates_reach_the_group_and_go_with_an_overwrite(out):
    for names in ("abcdef", "uvwxyz"):
        labelled = xarray.DataArray(X, dims=["range", "antenna", "pulse"], coords={"antenna": list(names)})
        with dcgemm.job(out, overwrite=True) as job:
            job.herk(labelled, "r")
        assert "".join(xarray.open_zarr(out)["antenna"].values) == names


def test_a_map_shares_the_cores_among_its_calls_of_the_blas(out):
    def threads():
        return sum(x["num_threads"] for x in threadpool_info() if x["internal_api"] == "openblas")

    def seen(x):
        return np.full(x.shape, threads())

    if not (before := threads()):
        pytest.skip("other libraries keep a number for each thread")
    with threadpool_limits(1, "blas"):
        least = threads()
    with dcgemm.job(out, threads=4) as job:
        shared = job.map(seen, np.zeros(64), "shared", core=0, shape=(64,), dtype=int, chunks=1)
    assert (*shared.array[...], threads()) == (*[least] * 64, before)


@pytest.mark.parametrize("chunks", [None, (100, 20, 20)])
def test_a_function_may_keep_its_arguments(out, chunks):
    x, kept = np.arange(3000 * 400.0).reshape(3000, 20, 20), []

    def keep(block):
        kept.append(block)
        return block

    with dcgemm.job(out, threads=2) as job:
        job.map(keep, x, "same", core=2, shape=x.shape, dtype=float, chunks=chunks)
    np.testing.assert_array_equal(np.sort(np.concatenate(kept), axis=0), x)
