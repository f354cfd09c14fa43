"""Patient names and birth dates are removed from free text, and other text is preserved."""

from unicodedata import normalize

import pytest

from ctreg.data.scan import Scan
from ctreg.data.series import Series
from ctreg.io.dicom.identity import create_identity, is_identifying, redact_patient_names
from dicom_files import create_dataset


def create_scan(source="scan", **attributes):
    header = create_dataset(
        **{"PatientID": "P1", "PatientBirthDate": "19510203", "SeriesDate": "20200117"} | attributes
    )
    return Scan(None, series=Series([header], None), name=source)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Smith^John", "SmithJohn_001.dcm johnsmith JSMITH SMITHJ cbctsmith", "…_001.dcm … … … cbct…"),
        ("Smith^John", "CTJohn johnCT Johnson", "CT… …CT Johnson"),
        ("Doe^Jo", "CBCTJODOE JDoe does", "CBCT… … does"),
        ("Li^Wu", "LI_WU liwu CT-Li liver Linac", "…_… … CT-… liver Linac"),
        ("Smith^John^Q^Dr^Jr", "Dr John Q Smith Jr", "… … Q … …"),
        ("SMITHJOHN", "Smith_John", "…"),
        ("SmithJohn", "John Smith", "… …"),
        ("O'Neil^Mary-Ann", "ONEIL maryann", "… …"),
        ("Müller^Jörg", "MUELLER Muller M_ller Joerg", "… … … …"),
        ("Müller^Jörg", normalize("NFD", "/Müller/Jörg/ct"), "/…/…/ct"),
        ("MUELLER^JOERG", "Müller, Jörg", "…, …"),
        ("Weiß^Søren", "WEISS Soeren Soren Søren", "… … … …"),
        ("Иванов^Ян", "ИВАНОВ_Ян КТ", "…_… КТ"),
        ("Wang^Xiao=王^小东", "患者王小东胸部 WangXiao", "患者…胸部 …"),
        ("P1", "P1/ct", "P1/ct"),
        ("", "Thorax 3.0 B31f", "Thorax 3.0 B31f"),
    ],
)
def test_name_spellings_are_redacted(name, text, expected):
    assert redact_patient_names(text, create_scan(PatientName=name)) == expected


@pytest.mark.parametrize(
    "date",
    [
        *("19510203", "1951-02-03", "03.02.1951", "02/03/1951", "02031951", "2/3/1951", "3. 2. 1951", "1951_2_3"),
        *("510203", "03.02.51", "3 Feb 1951", "03FEB1951", "February 3rd, 1951", "3 février 1951", "03-Feb-51"),
    ],
)
def test_birth_date_formats_are_redacted(date):
    assert redact_patient_names(f"CT_{date}_a", create_scan()) == "CT_…_a"


def test_other_dates_and_numbers_are_kept():
    text = "2020-01-17 1951-02-04 13.2.1951 1.2.840.151020345"
    assert redact_patient_names(text, create_scan()) == text


def test_other_patient_names_are_redacted():
    assert redact_patient_names("Jones Brown", create_scan(OtherPatientNames=["Jones^A", "Brown^B"])) == "… …"


def test_each_scan_is_redacted_with_the_names_of_both():
    fixed = create_scan(PatientName="Smith^Ann", SeriesDescription="Jones planning")
    moving = create_scan("/Smith/cbct", PatientName="Jones^Ann")
    scans = {"fixed": fixed, "moving": moving, "other": Scan(None, name="Jones.nii")}
    first, second, third = create_identity(scans, anonymous=False).scans
    assert [first.description, second.source, third.source] == ["… planning", "/…/cbct", "….nii"]


def test_patient_id_name_and_scan_date_are_identifying():
    headers = [create_scan(PatientName="Smith", PatientID="AB-123").series.first_header]
    names = ["ab_123", "smith", "fx_17.01.2020", "case_7"]
    assert [is_identifying(name, headers) for name in names] == [True, True, True, False]
