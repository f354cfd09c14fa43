"""Rejection of CTs that are unsuitable for commissioning."""

import pytest

from ctreg import InputError
from ctreg.data.scan import Scan
from ctreg.io.images import write_image
from ctreg_vxmpp import known_motion
from ctreg_vxmpp.example import phantom_ct
from helpers import THORAX, run_job


@pytest.fixture(scope="module")
def ct():
    return phantom_ct(spacing_mm=5)


def test_short_ct_is_rejected(ct, tmp_path):
    write_image(tmp_path / "ct.nii.gz", ct.crop(ct.grid.get_subgrid((0, 0, 20), (*ct.grid.shape[:2], 26))))
    with pytest.raises(InputError, match="ct.nii.gz is 30 mm long .* at least 80 mm"):
        run_job(THORAX, "commission", fixed=tmp_path / "ct.nii.gz", output_dir=tmp_path / "output")


def test_ct_with_too_little_tissue_is_rejected(ct):
    narrow_ct = ct.crop(ct.grid.get_subgrid((32, 24, 0), (36, 28, 16)))
    with pytest.raises(InputError, match="voxels of tissue"):
        next(known_motion.iterate_commissioning_tests(Scan(narrow_ct))).create_case()
