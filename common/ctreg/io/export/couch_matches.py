"""Assign the rigid registrations of an export to its treatment scans."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import numpy as np
from pydicom.uid import CTImageStorage

from ctreg.data.attributes import get_items, get_referenced_uids, get_text
from ctreg.errors import InputError, wrap_read_errors
from ctreg.io.dicom.index import EntryKind, IndexEntry
from ctreg.io.dicom.objects import get_plane_to_lps
from ctreg.io.dicom.registration import get_image_uids, get_rigid_matrix
from ctreg.io.export.references import ReferenceResolver, format_entries
from ctreg.io.initial_transform import to_initial_transform
from ctreg.ops.affine import transform_points

MATCH_TOLERANCE_MM = 0.1
"""Two couch matches are equal if they map no point of the scan to positions further apart than this."""


@dataclass(frozen=True)
class CouchMatch:
    """The rigid registration of a treatment scan to the planning CT.

    Attributes:
        scan_to_ct: the 4×4 matrix from points of the treatment scan to points of the planning CT, in LPS mm.
        registration: the Spatial Registration that contains the matrix.
    """

    scan_to_ct: np.ndarray
    registration: IndexEntry


def _is_registration_of_scan(
    resolver: ReferenceResolver, registration: IndexEntry, ct: IndexEntry, scan: IndexEntry
) -> bool:
    """Return whether `registration` applies to `scan`, and not to another series in its frame (PS3.3 C.20.2)."""
    image_uids = get_image_uids(registration.header)
    if not image_uids.isdisjoint(scan.paths):
        return True
    for other in resolver.all_series:
        if other.is_from_ctreg or other in (ct, scan) or other.frame_of_reference_uid != scan.frame_of_reference_uid:
            continue
        if other.stamp.date_time != scan.stamp.date_time or not image_uids.isdisjoint(other.paths):
            return False
    # If its references to the CT are intact, those in the frame of `scan` are to a series that was not exported.
    unresolved_uids = get_image_uids(registration.header, scan.frame_of_reference_uid) - ct.instance_uids
    references_absent_series = bool(unresolved_uids) and not image_uids.isdisjoint(ct.paths)
    return not references_absent_series or registration.stamp.iso_date == scan.stamp.iso_date


def find_couch_matches(resolver: ReferenceResolver, ct: IndexEntry, scan: IndexEntry) -> list[CouchMatch]:
    """Return the registrations between a treatment scan and a planning CT, in chronological order.

    Args:
        resolver: the entries of the export.
        ct: the planning CT.
        scan: the treatment scan.
    """
    matches = []
    for registration in resolver.get_entries(EntryKind.REGISTRATION):
        # A registration of other scans raises an InputError. It is reported later, as unused.
        with suppress(InputError), wrap_read_errors(registration.path):
            scan_to_ct = get_rigid_matrix(registration.header, ct, scan)
            if _is_registration_of_scan(resolver, registration, ct, scan):
                matches.append(CouchMatch(scan_to_ct, registration))
    return matches


def find_orphan_matches(resolver: ReferenceResolver, ct: IndexEntry) -> list[IndexEntry]:
    """Return the registrations in `resolver` between `ct` and a CT series of which the export contains no slice."""
    exported_uids = {uid for series in resolver.all_series for uid in series.paths}

    def is_orphan(registration: IndexEntry) -> bool:
        items = get_items(registration.header, "RegistrationSequence")
        frame_uids = {registration.frame_of_reference_uid, *(get_text(item, "FrameOfReferenceUID") for item in items)}
        if ct.frame_of_reference_uid not in frame_uids:
            return False
        for item in items:
            images = get_items(item, "ReferencedImageSequence")
            is_ct_series = {get_text(image, "ReferencedSOPClassUID") for image in images} == {CTImageStorage}
            if is_ct_series and exported_uids.isdisjoint(get_referenced_uids(item, "ReferencedImageSequence")):
                return True
        return False

    return list(filter(is_orphan, resolver.get_entries(EntryKind.REGISTRATION)))


def _is_same_match(first: CouchMatch, second: CouchMatch, scan: IndexEntry) -> bool:
    """Compare two matches at the corners of `scan`, where their difference is largest."""
    with wrap_read_errors(scan.path):
        plane_to_lps = get_plane_to_lps(scan.header)
        offsets_mm = np.array(scan.slice_positions_mm) - plane_to_lps[:3, 3] @ plane_to_lps[:3, 2]
        corners = product((0, scan.header.Columns), (0, scan.header.Rows), (offsets_mm.min(), offsets_mm.max()))
        corners_lps = transform_points(plane_to_lps, np.array(list(corners)))
    differences_mm = transform_points(first.scan_to_ct, corners_lps) - transform_points(second.scan_to_ct, corners_lps)
    return bool(np.linalg.norm(differences_mm, axis=1).max() <= MATCH_TOLERANCE_MM)


def select_couch_match(
    resolver: ReferenceResolver, ct: IndexEntry, scan: IndexEntry
) -> tuple[np.ndarray | None, IndexEntry | None]:
    """Select the couch match that a fraction was treated with, according to `--couch_match`.

    Args:
        resolver: the entries of the export, and the options.
        ct: the planning CT.
        scan: the treatment scan.

    Returns:
        The 4×4 matrix from points of `ct` to points of `scan`, and the registration that contains it. Both are None if
        there is no match. With `--couch_match headers`, the matrix is the identity and the registration None.

    Raises:
        InputError: if several matches differ, and neither the option nor their times select one.
    """
    rule = resolver.options.couch_match
    if rule == "headers":
        return np.eye(4), None
    if not (matches := find_couch_matches(resolver, ct, scan)):
        return None, None
    selected = matches[-1] if rule == "last" else matches[0]
    conflicting = [
        match.registration for match in matches if match is not selected and not _is_same_match(match, selected, scan)
    ]
    listing = format_entries(match.registration for match in matches)
    if conflicting and rule is None:
        raise InputError(
            f"{scan} has several couch matches; select the treated one with --couch_match first or last, "
            f"or use --leave_out: {listing}"
        )
    stamp = selected.registration.stamp
    if any((other.stamp.date, other.stamp.time) == (stamp.date, stamp.time) for other in conflicting):
        raise InputError(f"the couch matches of {scan} have the same date and time; use --leave_out: {listing}")
    with wrap_read_errors(selected.registration.path):
        return to_initial_transform(selected.scan_to_ct), selected.registration
