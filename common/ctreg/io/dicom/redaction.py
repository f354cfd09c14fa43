"""Redact a patient's names and birth date in free text, such as a description, a path or an error message."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from pydicom import Dataset

from ctreg.data.attributes import get_text

PLACEHOLDER = "…"
NAME_KEYWORDS = ("PatientName", "OtherPatientNames", "PatientBirthName", "PatientMotherBirthName")
MIN_SUBSTRING_LETTERS = 5
"""A match with this many letters is redacted even inside a word. A shorter one must be a whole word."""

MIN_LETTERS_WITH_INITIAL = 3
"""A match with this many letters is also redacted together with an adjacent initial of the patient."""

TRANSLITERATIONS = {
    "ä": "ae",
    "ö": "oe",
    "ü": "ue",
    "å": "aa",
    "æ": "ae?",
    "œ": "oe",
    "ø": "oe?",
    "ł": "l",
    "đ": "dj?",
    "ð": "dh?",
    "þ": "th",
    "ı": "i",
}
"""Regular expressions for the ASCII spellings that removing a diacritic does not give."""

MONTH_PREFIXES = (
    "jan|ene|gen",
    "feb|fev",
    "ma(?:e?r)|mrz|mrt",
    "a[pbv]r",
    "ma[yigj]|mei",
    "jun|juin|giu",
    "jul|juil|lug",
    "aug|aou|ago",
    "se[pt]",
    "o[ckt]t|out",
    "nov",
    "d[ei][cz]",
)
"""A pattern for the start of each month's name in English, German, French, Spanish, Portuguese, Italian and Dutch."""

DATE_SEPARATOR = r"(?:[\W_年月년월]{1,3}| (?:of|de) )"
type Span = tuple[int, int]


def _fold_text(text: str) -> str:
    """Return `text` in lower case and without diacritics."""
    return "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))


def _has_case(text: str) -> bool:
    """Return whether `text` contains a letter of a script with upper and lower case."""
    return text.lower() != text.upper()


def _is_word_boundary(text: str, index: int) -> bool:
    """Return whether a word can start at `index`: beside a non-letter, or at a case change (`ctLi`, `CTLi`)."""
    before, after, following = text[:index][-1:], text[index : index + 1], text[index + 1 : index + 2]
    if not (_has_case(before) and _has_case(after)):
        return True
    return after.isupper() and (before.islower() or following.islower())


def _get_name_parts(header: Dataset) -> set[str]:
    """Return the words of all name components. A pseudonym that equals the patient ID is not a name."""
    patient_id = get_text(header, "PatientID").casefold()
    parts = set()
    for keyword in NAME_KEYWORDS:
        name = unicodedata.normalize("NFKC", get_text(header, keyword))
        if name.strip("^ ").casefold() != patient_id:
            words = "".join(char if unicodedata.category(char)[0] in "LM" else " " for char in name)
            camel_case_words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", words)
            parts |= {*words.split(), *camel_case_words.split()}
    return {part.casefold() for part in parts if _fold_text(part)}


def _build_part_pattern(part: str) -> str:
    """Return a pattern for the spellings of `part` in folded text: `müller` matches muller, mueller and m_ller."""
    is_long = len(part) >= MIN_SUBSTRING_LETTERS
    is_mostly_ascii = 2 * sum(map(str.isascii, part)) > len(part)
    patterns = []
    for letter in re.findall(r"[aou]e|.", part):
        spellings = [TRANSLITERATIONS[letter]] if letter in TRANSLITERATIONS else []
        spellings.append(re.escape(_fold_text(letter)))
        if len(letter) == 2 and len(part) > MIN_LETTERS_WITH_INITIAL:  # The header may be the transliteration.
            spellings += [letter[0], *{"ae": "æ", "oe": "ø"}.get(letter, "")]
        if is_long and is_mostly_ascii and not letter.isascii() and _has_case(letter):
            spellings.append("[_?\ufffd]{0,2}")  # An exporter replaced or dropped the letter.
        patterns.append(f"(?:{'|'.join(spellings)})")
    return ("[ '’_^-]?" if is_long else "").join(patterns)


def _join_adjacent_spans(spans: set[Span]) -> set[Span]:
    """Return `spans` and the concatenation of each two of them that are adjacent."""
    return spans | {(start, end) for start, first_end in spans for next_start, end in spans if next_start == first_end}


def _find_name_spans(text: str, folded_text: str, offsets: list[int], header: Dataset) -> Iterator[Span]:
    """Yield the spans of `text` that contain one name part, several joined parts, or a part with an initial.

    `offsets` maps each index of `folded_text` to the index in `text`.
    """
    parts = _get_name_parts(header)
    initials = {_fold_text(part)[0] for part in parts}
    # A single cased letter is an initial, not a name. The lookahead finds overlapping matches.
    patterns = [f"(?=({_build_part_pattern(part)}))" for part in parts if len(part) > 1 or not _has_case(part)]
    spans = {match.span(1) for pattern in patterns for match in re.finditer(pattern, folded_text)}
    for start, end in _join_adjacent_spans(_join_adjacent_spans(spans)):  # Up to four parts without a separator.
        if end - start >= MIN_SUBSTRING_LETTERS:
            yield offsets[start], offsets[end]
        candidates = [(start, end)]
        if end - start >= MIN_LETTERS_WITH_INITIAL:
            if folded_text[:start][-1:] in initials:
                candidates.append((start - 1, end))
            if folded_text[end : end + 1] in initials:
                candidates.append((start, end + 1))
        for word_start, word_end in candidates:
            if _is_word_boundary(text, offsets[word_start]) and _is_word_boundary(text, offsets[word_end]):
                yield offsets[word_start], offsets[word_end]


def build_date_pattern(date: str) -> str | None:
    """Return a pattern for a DICOM `date` in any field order, in lower-case text; None if `date` is invalid."""
    digits = re.sub(r"\D", "", date)
    if len(digits) != 8 or not 1 <= int(digits[4:6]) <= len(MONTH_PREFIXES):
        return None
    year, month, day = digits[:4], digits[4:6], digits[6:]
    any_year, any_day = f"(?:{year[:2]})?{year[2:]}", f"0?{int(day)}(?:st|nd|rd|th|er)?"
    month_name = f"(?:{MONTH_PREFIXES[int(month) - 1]})[a-z]{{0,7}}"
    patterns = []
    for order in ("ymd", "dmy", "mdy", "ydm"):
        for fields, separator, is_delimited in (
            ({"y": year, "m": month, "d": day}, f"{DATE_SEPARATOR}?", False),
            ({"y": year[2:], "m": month, "d": day}, "", True),
            ({"y": any_year, "m": f"0?{int(month)}", "d": any_day}, DATE_SEPARATOR, True),
            ({"y": any_year, "m": month_name, "d": any_day}, f"{DATE_SEPARATOR}?", True),
        ):
            pattern = separator.join(fields[field] for field in order)
            patterns.append(rf"(?:(?<!\d)|(?=\D)){pattern}(?!\d)" if is_delimited else pattern)
    return "|".join(patterns)


def redact_text(text: str, headers: Iterable[Dataset]) -> str:
    """Return `text` with `PLACEHOLDER` for each name and birth date of the patients in the DICOM `headers`."""
    folded_chars = [_fold_text(char) for char in text]
    folded_text = "".join(folded_chars)
    offsets = [*(index for index, chars in enumerate(folded_chars) for _ in chars), len(text)]
    spans: list[Span] = []
    for header in headers:
        spans += _find_name_spans(text, folded_text, offsets, header)
        if pattern := build_date_pattern(get_text(header, "PatientBirthDate")):
            spans += [(offsets[match.start()], offsets[match.end()]) for match in re.finditer(pattern, folded_text)]
    redacted_indices = {index for start, end in spans for index in range(start, end)}
    result = []
    for index, char in enumerate(text):
        if index not in redacted_indices:
            result.append(char)
        elif index - 1 not in redacted_indices:
            result.append(PLACEHOLDER)
    return "".join(result)
