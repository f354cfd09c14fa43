"""Connected regions that a registration flags on the fixed scan."""

from typing import Annotated

from ctreg.results.record import Record, declare_json_key


class Region(Record):
    """A connected region.

    Attributes:
        volume_ml: its volume.
        center_lps: its centroid in the fixed scan, in mm.
    """

    volume_ml: Annotated[float, declare_json_key("ml")]
    center_lps: Annotated[list[float], declare_json_key("centre_lps")]


class ChangedRegion(Region):
    """A region of anatomical change, which has no correspondence in the other scan.

    Attributes:
        change_hu: the moving scan's density there minus the fixed scan's.
    """

    change_hu: float
