"""Fixtures that render a registration's page from stored JSON and open it in a browser."""

import json

import pytest

from browser import open_browser
from ctreg.outputs.registration import OutputSource
from ctreg.report.registration import render_registration_page
from ctreg.results.registration import RegistrationRecord


@pytest.fixture(scope="module")
def shared_browser():
    """One browser for all tests of a module."""
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="session")
def content(dicom_result):
    """The viewer's content for `dicom_result`, after a JSON round trip."""
    return json.loads(json.dumps(OutputSource(dicom_result.case_result, dicom_result.record).viewer_content))


@pytest.fixture
def metrics(dicom_result):
    """A mutable copy of the metrics of `dicom_result`."""
    return json.loads(json.dumps(dicom_result.metrics))


@pytest.fixture
def open_page(shared_browser, tmp_path):
    """A function that renders a page, opens it, and returns the browser."""

    def open_page(metrics, content):
        (tmp_path / "page.html").write_text(
            render_registration_page(RegistrationRecord.from_json(metrics), content), encoding="utf-8"
        )
        shared_browser.open_file(tmp_path / "page.html")
        return shared_browser

    yield open_page
    assert not shared_browser.page_errors
