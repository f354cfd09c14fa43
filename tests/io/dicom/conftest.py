import pytest

from dicom_files import write_ct
from ramp_series import RAMP


@pytest.fixture
def ct_directory(tmp_path):
    """A directory with `RAMP` as a CT series."""
    return write_ct(tmp_path / "ct", RAMP)
