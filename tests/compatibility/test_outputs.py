"""What the release stored opens, is recognised if it is finished, and is resumed if it is not.

Each call checks its own values. `state` is what the release itself made of the same files.
"""

import os

import pytest

from tests.oracle import raises

from . import archive, operations, workflows  # noqa: F401 (they register their cases)
from .cases import OPERATIONS, WORKFLOWS, printed

CASES = OPERATIONS | WORKFLOWS
# The release's `image` made these steps. A map reads the inputs where they lie, so none is left to do.
COPIES_OF_INPUTS = "work/visibilities", "work/gains", "work/weights_0"


def each(cases, finished):
    chosen = {name: case for name, case in cases.items() if (case.stop is None) == finished}
    return pytest.mark.parametrize("case", chosen.values(), ids=list(chosen))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    root = tmp_path_factory.mktemp("release").resolve()
    return root, archive.unpack(root)


@pytest.fixture
def root(unpacked):
    return unpacked[0]


@pytest.fixture
def state(unpacked, case):
    return unpacked[1][case.name]


def assert_described_alike(case, root, state):
    described = printed("info", case.out(root))
    assert {key: described[key] for key in state["info"]} == state["info"]


def repeated(case, root):
    """Repeat a finished call, which must change nothing."""
    before = archive.files_in(root / case.name)
    result, _ = case.call(root)
    assert archive.files_in(root / case.name) == before
    return result


def resumed(case, root, state):
    """Repeat an unfinished call, which must keep what the release kept, and leave no journal or lease."""
    result, written = case.call(root)
    assert written, "the writes were not seen"
    assert sorted(written & set(state["kept"])) == []
    assert [path for name in (".dcgemm", "work") for path in case.out(root).rglob(name)] == []
    return result


def assert_as_much_resumed(report, released):
    if report.flops:
        assert report.flops_resumed >= released["flops_resumed"]
    else:  # a stage or a sorted run that was not kept would be written again
        assert report.bytes_written <= released["bytes_written"]


def assert_same_outcome(outcome, state):
    arrays = outcome.to_dict()["arrays"]
    assert {name: arrays[name] for name in state["arrays"]} == state["arrays"]
    assert outcome.summary.keys() >= state["summary"].keys()


def test_every_archived_state_is_tested(unpacked):
    assert unpacked[1].keys() == CASES.keys()


@each(OPERATIONS, finished=True)
def test_a_finished_output_is_recognised(case, root, state):
    assert_described_alike(case, root, state)
    result = repeated(case, root)
    if "report" in state:
        assert (result.report.tasks, result.report.flops_resumed) == (0, result.report.flops)


@each(OPERATIONS, finished=False)
def test_an_unfinished_run_resumes(case, root, state):
    assert_described_alike(case, root, state)
    result = resumed(case, root, state)
    if "report" in state:
        assert_as_much_resumed(result.report, state["report"])
    assert printed("info", case.out(root))["finished"]


@each(WORKFLOWS, finished=True)
def test_a_finished_workflow_is_recognised(case, root, state):
    outcome = repeated(case, root)
    assert outcome.reports == {}
    assert_same_outcome(outcome, state)


@each(WORKFLOWS, finished=False)
def test_an_unfinished_workflow_resumes(case, root, state):
    outcome = resumed(case, root, state)
    for name, released in state["reports"].items():
        if name not in COPIES_OF_INPUTS:
            assert_as_much_resumed(outcome.reports[name], released)
    assert_same_outcome(outcome, state)
    assert repeated(case, root).reports == {}


@pytest.fixture(scope="module")
def touched(tmp_path_factory):
    """Unpack the archive again, and give every input a new modification time."""
    root = tmp_path_factory.mktemp("touched").resolve()
    archive.unpack(root)
    for path in (root / "inputs").rglob("*"):
        os.utime(path, (1e9, 1e9))
    return root


@pytest.mark.parametrize(
    "name",
    [*WORKFLOWS, "gemm-finished", "gemm-part_way", "update_in_place-finished", "csr_transpose-merging"],
)
def test_the_releases_fingerprints_still_reveal_a_changed_input(name, touched):
    before = archive.files_in(touched / name)
    with raises(FileExistsError, "has changed|other operands"):
        CASES[name].call(touched)
    assert archive.files_in(touched / name) == before
