"""The goals file and its grammar."""

from dataclasses import astuple

import numpy as np
import pytest

from ctreg import InputError
from ctreg.data.structures import Structure
from ctreg.io.goal_grammar import DoseContext
from ctreg.io.goals import read_goals
from helpers import for_each_seed

NAMES = ["Spinal cord", "Lung L", "Lung R", "PTV 60", "GTV #2", "#1 node", "Parotid, left", "Rib?", "Ribs"]
STRUCTURES = [Structure(number, name, [np.zeros((3, 3))]) for number, name in enumerate(NAMES)]


def to_tuple(goal):
    """Return (structure name, metric, amount, volume unit, at most, limit, α/β)."""
    *fields, limit, alpha_beta, _ = astuple(goal.constraint)
    return (goal.structure.name, *fields, pytest.approx(limit), alpha_beta)


def parse_goals(tmp_path, text, prescription_gy=60):
    (tmp_path / "goals.txt").write_text(text, encoding="utf-8")
    return [to_tuple(goal) for goal in read_goals(tmp_path / "goals.txt", STRUCTURES, DoseContext(prescription_gy, 66))]


@pytest.mark.parametrize(
    "text",
    [
        "Spinal cord Dmax < 45.5 Gy a/b 2",
        "\ufeffGoals, version 2\n\nStructure;Metric;Sign;Limit;Unit;α/β\r\nSPINAL CORD;max;<=;45,5;Gy;2\r\n;;;;;\r\n",
        '"Spinal cord",Dmax,≤ 4550 cGy,a/b 2,,',
        "# from the protocol\nspinal cord:\tnear-max <45.5Gy (EQD2, α/β = 2 Gy)  # Hard",
        "Lung 60 Gy in 30 fractions\nOrgans at risk\nSpinal cord Max[Gy] < 45,5 a/b 2",
        'Priority,a/b,Limit (Gy),Sign,Metric,ROI,Notes\n1,2,"45,5",<,Dmax,Spinal cord,"50 Gy, if needed"',
        ",Structure,DVH objective,Evaluator,alpha/beta\n0,Spinal cord,Max[Gy],<=45.5,2",
    ],
)
def test_free_text_and_table_notations_give_the_same_goal(tmp_path, text):
    assert parse_goals(tmp_path, text) == [("Spinal cord", "max", 0, "%", True, 45.5, 2)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("PTV 60 D95 >= 95%", ("D", 95, "%", False, 57)),
        ("PTV 60 V107% < 2 cc", ("V", 64.2, "ml", True, 2)),
        ("PTV 60 Dmin > 54 Gy", ("min", 0, "%", False, 54)),
        ("Lung L mean < 20 Gy", ("mean", 0, "%", True, 20)),
        ("Lung L,mean,<,2.05E+01,Gy", ("mean", 0, "%", True, 20.5)),
        ("Lung L V20 < 35 %", ("V", 20, "%", True, 35)),
        ("Lung L V20Gy[%] <= 35", ("V", 20, "%", True, 35)),
        ("Lung L V2000cGy[cc] < 350 cm³", ("V", 20, "ml", True, 350)),
        ("Lung L D0.03cc[Gy] < 45", ("D", 0.03, "ml", True, 45)),
        ("Lung L D0,035cc < 45,000 Gy", ("D", 0.035, "ml", True, 45)),
        ("Lung L CV12.5Gy[cc] > 1500", ("CV", 12.5, "ml", False, 1500)),
        ("Lung L DC1000cc[Gy] < 13.5", ("DC", 1000, "ml", True, 13.5)),
        ("Structure,Metric,Sign,Limit,Unit,Priority\nLung L,Dmax,<,45,Gy,1", ("max", 0, "%", True, 45)),
    ],
)
def test_metrics_are_converted_to_gy_and_ml(tmp_path, text, expected):
    assert [goal[1:] for goal in parse_goals(tmp_path, text)] == [(*expected, None)]


@pytest.mark.parametrize(
    ("requested_name", "expected"),
    [("Lung*", ["Lung L", "Lung R"]), *((name, [name]) for name in ("GTV #2", "#1 node", "Parotid, left", "Rib?"))],
)
def test_a_name_is_literal_except_for_an_asterisk(tmp_path, requested_name, expected):
    goals = parse_goals(tmp_path, f"# Lung L mean < 1 Gy\n{requested_name} mean < 20 Gy # remark")
    assert [goal[0] for goal in goals] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\nSpinal cord,Dmax,<,45,2", "line 2.*with its unit"),
        ("Lung L mean < 20 Gy\nSpinal cord Dmax 45 Gy", "line 2.*is no goal"),
        ("Lung L mean < 20 Gy\nHeart below 30 Gy", "line 2.*is no goal"),
        ("Lung L mean < 20 Gy\nHeart 30", "line 2.*is no goal"),
        ("Spine 45 Gy max\nLung L mean < 20 Gy", "line 1.*is no goal"),
        ("Spinal cord 45\nLung L mean < 20 Gy", "line 1.*is no goal"),
        ("Spinal cord 45 Gy in 30 fractions\nLung L mean < 20 Gy", "line 1.*is no goal"),
        ("Cord 45 Gy\nStructure,Goal\nLung L,mean < 20 Gy", "line 1.*is no goal"),
        ("Lung L mean < 20 Gy\nSpinal cord,Dmax,,,Gy", "line 2.*is no goal"),
        ("Spinal cord,Dmax,<,45,Gy,1", "line 1.*is no goal"),
        ("Spinal cord,Dmax,<,45,5,Gy", "line 1.*is no goal"),
        ("Spinal cord Dmax < 45 Gy (50 Gy)", "line 1.*is no goal"),
        ("Spinal cord Dmax < 45 Gy EQD2", "line 1.*is no goal"),
        ("Spinal cord Dmax < 45 Gy; Lung L mean < 20 Gy", "line 1.*no structure"),
        ("Structure;Goal;Variation\nSpinal cord;Dmax < 45 Gy;50", "line 2.*is no goal"),
        ("Structure,Metric,Evaluator\nSpinal cord,Max[Gy],<45,5", "line 2.*more cells"),
        ("PTV 60 D95 >= 5,700 cGy", "line 1.*5700 or 5.7"),
        ("Lung L CV12Gy > 1.500 cc", "1500 or 1.5"),
        ("PTV 60 V107 < 2 %", "V107% or V107Gy"),
        ("Lung L D0.03 < 45 Gy", "D0.03% or D0.03cc"),
        ("Lung L Max[Gy] < 45 cGy", "two units"),
        ("Lung L Dmax < 4500 Gy", "is it in cGy"),
        ("Lung L Dmax < 45 Gy a/b 50", "α/β of 50"),
        ("Lung L Dmax < 90 % a/b 3", "EQD2 in Gy"),
        ("Cord Dmax < 45 Gy", "did you mean 'Spinal cord'"),
        ("Lung L V20 < 35 Gy", "% or cc"),
        ("Lung L D120 < 35 Gy", "over 100"),
        ("Lung L mean < 3 cc", "dose in cc"),
        ("PTV 60 D95 > 95 %", "--prescription_gy"),
        ("Nothing yet", "holds no goal"),
        ("* mean < 20 Gy\n" * 300, "limit of 2000"),
    ],
    ids=lambda value: value[:40],
)
def test_an_ambiguous_goal_is_rejected_with_its_line_number(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_goals(tmp_path, text, prescription_gy=None)


@for_each_seed
def test_a_line_with_a_structure_and_a_limit_is_never_skipped_or_misread(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        tokens = ["Spinal cord", "Dmax", "<", "45", "Gy", *rng.choice(["", "1", "(50)", "hard", "50 Gy"], 1)]
        tokens = [token for token in tokens if token in ("Spinal cord", "45") or rng.random() > 0.15]
        line = rng.choice([" ", ",", ";", "\t", " | "]).join(rng.permutation(tokens) if rng.random() < 0.5 else tokens)
        try:
            goals = parse_goals(tmp_path, f"{line}\nLung L mean < 20 Gy")
        except InputError as error:
            assert "line 1" in str(error)
        else:
            assert goals[0][:5] == ("Spinal cord", "max", 0, "%", True) and goals[0][6] is None, line
            assert goals[0][5] == 45 or "45" not in line.partition("<")[2], line
