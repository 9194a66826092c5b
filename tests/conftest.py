import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.mishaps import Patches

# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Property tests try the same few examples every time.
# `pytest --hypothesis-profile long --timeout 0` tries many new ones.
settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    # A busy machine must not fail a test, and examples may share a test's `tmp_path`.
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=20_000, derandomize=False)
settings.load_profile("quick")

_LONG_FILES = (
    "docs cluster faults contract memory s3 s3_servers verify resume reductions page series campaign"
)


def pytest_collection_modifyitems(items):
    """The long files go first, or one process would be left to finish them alone."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _LONG_FILES.split())


@pytest.fixture(scope="session")
def shared_data():
    """The folder of measured data, which lies beside the repository and is read in place."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the measured data in ../shared/data is absent")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Patches(tmp_path_factory.mktemp("operands"))


@pytest.fixture(autouse=True)
def _monitor_keeps_working(caplog):
    """A job hides its monitor's failure, so every test looks for one."""
    yield
    records = [record for record in caplog.get_records("call") if record.name == "dcgemm.dashboard.monitor"]
    assert [record.exc_info for record in records if record.exc_info] == []
