from dataclasses import replace

import pytest

import ctreg
from ctreg.registration.pipeline import Pipeline


@pytest.fixture
def register_with_shared_transform(dicom_dataset, dicom_result, monkeypatch):
    """`ctreg.register` for `dicom_dataset` with further options, but with the transform of `dicom_result`.

    It reads, checks, propagates and measures the case as usual, and skips only the pipeline.
    """

    def get_shared_registration(pipeline, case, stopwatch):
        with stopwatch("registration"):
            return replace(dicom_result.case_result.registration, case=case)

    monkeypatch.setattr(Pipeline, "__call__", get_shared_registration)
    return lambda **options: ctreg.register(**dicom_dataset.files, **options, device="cpu")
