"""A planning system's export that tests modify. Nothing is registered, so its scans have 4×4×4 voxels."""

import numpy as np
import pydicom
import torch
from pydicom import uid

import dicom_files
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.export.course import read_export
from ctreg.io.export.options import ExportOptions
from ctreg.ops.affine import create_affine
from dicom_files import create_dataset

CENTER_LPS = (30, 0, 60)
GRID = dicom_files.create_slice_grid(Grid.from_center((4, 4, 4), 6, CENTER_LPS), spacing_mm=(6, 6, 6))


def read_reference(path):
    """Return a sequence item that references the DICOM instance at `path`."""
    dataset = pydicom.dcmread(path)
    return create_dataset(ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID)


class ExportBuilder:
    """Writes an export with a planning CT, the plan "A" and two CBCTs, to which a test adds objects.

    Attributes:
        directory: the root of the export.
        ct: the directory of the planning CT, dated 2020-01-01.
        cbcts: the directories of the CBCTs of 2020-01-09, with a couch match of 7 mm, and 2020-01-08, without one.
    """

    def __init__(self, directory):
        self.directory = directory
        self.ct = self.add_series("ct", "20200101")
        self.add_plan("A", self.ct)
        self.cbcts = [self.add_series("x/2", "20200109"), self.add_series("y", "20200108")]
        self.add_couch_match("m", self.cbcts[0], 7)

    def add_series(self, name, date, **attributes):
        """Write a CT series to the subdirectory `name`, and return its path."""
        scan = Volume(torch.zeros(1, 1, *GRID.shape), GRID)
        return dicom_files.write_ct(self.directory / name, scan, SeriesDate=date, **attributes)

    def add_plan(self, label, series, fraction_counts=(30,), **dose_options):
        """Write the structure set `s<label>`, the plan `p<label>` and the dose `d<label>` on `series`."""
        contours = {"CTV": dicom_files.create_sphere_contours(GRID, CENTER_LPS, 8)}
        structure_set = dicom_files.write_rtstruct(self.directory / f"s{label}", series, contours)
        plan = dicom_files.save_dataset(
            self.directory / f"p{label}",
            uid.RTPlanStorage,
            RTPlanLabel=label,
            RTPlanDate="20200102",
            FractionGroupSequence=[create_dataset(NumberOfFractionsPlanned=count) for count in fraction_counts],
            BeamSequence=[create_dataset(BeamNumber=number) for number in (1, 2)],
            ReferencedStructureSetSequence=[read_reference(structure_set)],
        )
        dicom_files.write_rtdose(
            self.directory / f"d{label}", series, GRID, ReferencedRTPlanSequence=[read_reference(plan)], **dose_options
        )

    def add_couch_match(self, name, cbct, shift_x_mm, rotation=None, **attributes):
        """Write a rigid registration from `cbct` to the planning CT."""
        cbct_to_ct = create_affine(np.eye(3) if rotation is None else rotation, (shift_x_mm, 0, 0))
        items = [
            dicom_files.create_registration_item(
                dicom_files.read_first_header(series).FrameOfReferenceUID,
                matrix,
                ReferencedImageSequence=[read_reference(path) for path in series.iterdir()],
            )
            for series, matrix in ((self.ct, np.eye(4)), (cbct, cbct_to_ct))
        ]
        dicom_files.save_dataset(
            self.directory / name, uid.SpatialRegistrationStorage, RegistrationSequence=items, **attributes
        )

    def read_export(self, **options):
        """Read the export with `options`. The subdirectory `out` is the output directory."""
        return read_export(ExportOptions().with_values(export_dir=self.directory, **options), self.directory / "out")


def get_dates(export):
    return [fraction.cbct.stamp.iso_date for fraction in export.imaged_fractions]


def join_remarks(export):
    return " ".join(export.remarks)


def get_couch_shifts_mm(export):
    """Return the x translation of each fraction's couch transform; None for a fraction without one."""
    transforms = [fraction.couch_transform for fraction in export.imaged_fractions]
    return [None if transform is None else float(transform[0, 3]) for transform in transforms]
