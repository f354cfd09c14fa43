"""Conversion of file system errors to messages for users."""

import errno
import os

import pytest
from pydicom import Dataset
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from ctreg.errors import OutputError, wrap_write_errors


def test_failed_dicom_write_reports_the_system_message_without_a_traceback(tmp_path):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    dataset = Dataset()
    dataset.PatientID = "1"
    stream = DicomBytesIO()
    stream.is_little_endian, stream.is_implicit_VR = True, True
    stream.write = raise_disk_full
    with pytest.raises(OutputError) as raised, wrap_write_errors(tmp_path):
        write_dataset(stream, dataset)
    pydicom_error = raised.value.__cause__
    assert pydicom_error.errno is None and "Traceback" in str(pydicom_error)
    assert str(raised.value) == f"cannot write to {tmp_path}: {os.strerror(errno.ENOSPC)}"


def test_write_error_without_errno_keeps_its_message(tmp_path):
    with pytest.raises(OutputError) as raised, wrap_write_errors(tmp_path):
        raise OSError("encoder failed")
    assert str(raised.value) == f"cannot write to {tmp_path}: encoder failed"
