import pytest

from export_files import ExportBuilder


@pytest.fixture
def builder(tmp_path):
    """An export in `tmp_path` with one plan and two CBCTs."""
    return ExportBuilder(tmp_path)
