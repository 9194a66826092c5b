from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """The folder of measured data, which lies beside the repository and is read in place."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the measured data in ../shared/data is absent")
    return folder
