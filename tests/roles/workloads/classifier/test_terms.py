"""What differs from a job's terms is named with a line that mends it, in private jobs too."""

import datetime
import re
import tomllib

import msgspec
import numpy as np
import polars as pl
import pytest

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.data.dictionary import Entry
from fedjury.roles.data.examples import Example, gather
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.workloads.classifier import reading, statistics
from fedjury.roles.workloads.classifier.completion import complete
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from fedjury.roles.workloads.classifier.workload import Classifier
from tests.roles.workloads.classifier.test_dictionary import follow, read, save
from tests.roles.workloads.classifier.test_private_settings import privately

COUNT = 600
NORMAL = np.random.default_rng(0).normal(size=COUNT)
AGES = (55 + 12 * NORMAL).round()


def table(path, values, name="c", label="ab" * (COUNT // 2)):
    return save(path, x=NORMAL[::-1].round(2), label=label, **{name: values})


def cycled(*values):
    return [values[n * 7 // 3 % len(values)] for n in range(COUNT)]


def coded(values, code):
    return [value if n % 20 else code for n, value in enumerate(values)]


def openly(path, **given):
    return complete(ClassifierSettings(patient=False, **given), path)


def in_private(path, **given):
    return privately(path, patient=False, **given)[0]


@pytest.mark.parametrize("draft", [openly, in_private])
@pytest.mark.parametrize(
    ("name", "values", "change"),
    [
        ("weight", 80 + 17 * NORMAL, lambda v: v * 2.2046),
        ("temperature", 98.6 + NORMAL, lambda v: (v - 32) / 1.8),
        ("Hb", 13 + 1.8 * NORMAL, lambda v: v / 1.611),
        ("HbA1c", 7 + NORMAL, lambda v: (v - 2.15) * 10.929),
        ("crp", 30 * np.exp(NORMAL), lambda v: v / 10),
        ("crp", 3 * np.exp(NORMAL), lambda v: v * 10),
        ("sex", cycled(0, 1), lambda v: v + 1),
        ("sex", cycled(1, 2), lambda v: v - 1),
        ("icd", coded(cycled(*(f"{n:04}" for n in range(11, 19))), "V1"), lambda v: v.lstrip("0")),
        ("icd", cycled(*(f"E1{n}.9" for n in range(8))), lambda v: v.replace(".", "")),
    ],
)
def test_other_terms_get_the_line_that_mends_them(tmp_path, draft, name, values, change):
    settings = draft(clean := table(tmp_path / "a.csv", values, name))
    other = table(tmp_path / "b.csv", list(map(change, values)), name)
    with pytest.raises(FedjuryError, match=name) as refusal:
        read(settings, other)
    follow(str(refusal.value), other)
    found, expected = ([e.x for e in read(settings, path)] for path in (other, clean))
    assert np.allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("values", "code"), [(AGES, -9), (AGES / 2, 99), (cycled(0, 1), 9), (cycled(0, 1, 2, 3), -9)]
)
def test_a_code_near_the_values_is_unknown_or_named(tmp_path, values, code):
    path = table(tmp_path / "b.csv", coded(values, code))
    assert code in openly(path).dictionary["c"].missing
    with pytest.raises(FedjuryError, match=rf"`c = {{ missing = \[{code}\] }}`"):
        read(openly(table(tmp_path / "a.csv", values)), path)


def test_zero_is_unknown_in_a_small_measurement_but_not_in_a_grade(tmp_path):
    potassium = table(tmp_path / "a.csv", coded((4.3 + NORMAL / 2).round(1), 0))
    grades = table(tmp_path / "b.csv", coded(cycled(0, 2, 2, 2, 2), 1))
    assert [openly(path).dictionary["c"].missing for path in (potassium, grades)] == [(0,), ()]


def test_many_foreign_values_do_not_all_become_the_rest(tmp_path):
    wards = cycled(*(f"ward {letter}" for letter in "abcdefgh"))
    settings = in_private(table(tmp_path / "a.csv", wards))
    other = table(tmp_path / "b.csv", [ward.replace("ward", "Station") for ward in wards])
    with pytest.raises(FedjuryError, match="never 'ward a'"):
        read(settings, other)


@pytest.mark.parametrize(
    "values",
    [
        coded(AGES, -999),
        ["3a" if n % 150 == 0 else stage for n, stage in enumerate(cycled("1", "2", "4"))],
        range(COUNT),
        np.random.default_rng(0).permutation(COUNT),
    ],
    ids=["code", "rare stage", "row number", "shuffled number"],
)
def test_a_private_job_is_told_the_entry_that_it_cannot_learn(tmp_path, values):
    path = table(tmp_path / "a.csv", values)
    with pytest.raises(FedjuryError, match="if every site may know") as refusal:
        in_private(path)
    line = tomllib.loads(re.findall("`(.*?)`", str(refusal.value))[0])
    settings = in_private(path, dictionary=msgspec.convert(line, dict[str, Entry]))
    assert settings.dictionary["c"].kind == openly(path).dictionary["c"].kind
    assert len(read(settings, path)) == COUNT


@pytest.mark.parametrize("draft", [openly, in_private])
def test_a_rare_mark_and_numeric_diagnoses_are_categories(tmp_path, draft):
    marks = ["x" * (n % 10 == 0) for n in range(COUNT)]
    assert "x" in draft(table(tmp_path / "a.csv", marks)).dictionary["c"].values
    codes = ("250.0", "250.00", "401.9")
    settings = draft(table(tmp_path / "b.csv", cycled(*codes), "ICD9"))
    assert settings.dictionary["ICD9"].values[:3] == codes


@pytest.mark.parametrize("classes", [("AA", "Aa", "aa"), ("250.0", "250.00", "401")])
def test_classes_never_merge_unasked(tmp_path, classes):
    path = table(tmp_path / "a.csv", AGES, label=classes * (COUNT // 3))
    with pytest.raises(FedjuryError, match="one class or two"):
        openly(path)
    workload = Classifier(openly(path, classes=classes))
    assert [example.y for example in workload.read(path)][:3] == [0, 1, 2]


def test_figures_below_a_table_are_no_examples_and_no_class(tmp_path):
    path = save(tmp_path / "a.csv", id=range(COUNT), age=AGES, label=cycled(0, 1))
    rows = path.read_text()
    path.write_text(rows + "Total (n=600),33000,300\nMean,55,0.5\n\x1a")
    assert len(read(openly(path), path)) == COUNT
    path.write_text(rows + ",55,0.5\n")
    with pytest.raises(FedjuryError, match=r"line 602: its class '0\.5'"):
        read(openly(path), path)


def test_a_coarse_table_is_split_as_asked_whatever_its_values(tmp_path):
    rare = np.random.default_rng(0).random((3, 2000)) < 0.1
    path = save(tmp_path / "a.csv", year=2020 + rare[0], dose=0.5 + rare[1], label=rare[2])
    data = gather(reading.examples(openly(path), path), path, tmp_path, 0.2, lookalikes=True)
    assert len(data.unseen(data.test)) == pytest.approx(400, abs=30)


def test_predict_answers_for_a_child_but_not_for_another_unit(tmp_path):
    hb = (13.5 + 1.7 * NORMAL).round(1)
    settings = openly(save(tmp_path / "a.csv", age=AGES, hb=hb, label=cycled(0, 1)))
    found = reading.unlabelled(settings, save(tmp_path / "b.csv", age=[4, 50], hb=[12, 135]))
    assert [isinstance(item, Example) for item in found] == [True, False]


def test_a_job_that_knows_only_zeros_is_told_that_it_needs_a_range(tmp_path):
    settings = openly(table(tmp_path / "a.csv", [0] * COUNT))
    with pytest.raises(FedjuryError, match="in the job; the job needs a wider `range`"):
        read(settings, table(tmp_path / "b.csv", AGES))


@pytest.mark.parametrize(
    ("file", "lines", "message"),
    [
        ("a.mapping.toml", "wieght = { factor = 0.9 }", "no column 'wieght'; is 'weight' meant"),
        ("a.mapping.toml", "weight = { factor = nan }", "must be finite"),
        ("a.mapping.toml", "weight = { factor = 0.9 }\nWeight = {}", "the same name"),
        ("a.mapping.toml", 'decimal = ","', "must stand above"),
        ("a.csv.mapping.toml", "", r"rename it to a\.mapping\.toml"),
        ("a.mapping.toml.txt", "", r"rename it to a\.mapping\.toml"),
    ],
)
def test_a_slip_in_a_mapping_is_named(tmp_path, file, lines, message):
    settings = openly(path := table(tmp_path / "a.csv", AGES, "weight"))
    (tmp_path / file).write_text(f"[columns]\n{lines}")
    with pytest.raises(FedjuryError, match=message):
        read(settings, path)


def test_a_column_is_not_kept_because_its_name_was_mistyped(tmp_path):
    path = table(tmp_path / "a.csv", AGES, "discharge")
    with pytest.raises(FedjuryError, match="has 'dischrage', but the table has 'discharge'"):
        openly(path, dictionary={"dischrage": Entry("ignore")})


def test_parquet_may_hold_durations_and_bytes(tmp_path):
    odd = {"stay": [datetime.timedelta(n) for n in range(COUNT)], "raw": [b"\xff"] * COUNT}
    pl.DataFrame({"age": AGES, "label": cycled(0, 1), **odd}).write_parquet(tmp_path / "a.parquet")
    assert openly(tmp_path / "a.parquet").columns == ("age",)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (coded(AGES, "unknown"), "number"),
        (["<5", *AGES[1:]], "number"),
        (cycled("0042", "042", "42"), "category"),
        (cycled("1", "2", "3a", "3b"), "category"),
        (cycled("01.10.2023", "02.10.2023"), "ignore"),
        (45000 + AGES, "ignore"),
        (4_100_000_000 + AGES, "ignore"),
    ],
)
def test_pooled_statistics_take_a_column_for_what_it_is(tmp_path, values, kind):
    path = table(tmp_path / "a.csv", values)
    settings = statistics.drafted(ClassifierSettings(patient=False), path)
    total = sum(statistics.contribution(settings, path, (n, 3), 10, Gate(), 0) for n in range(3))
    pool = statistics.Pool(settings, total, 3, 0)
    assert pool.job_settings()["dictionary"]["c"]["type"] == kind


@pytest.mark.parametrize(
    ("sites", "values"),
    [
        ([("F", "M"), ("f", "m"), ("F", "m")], ["F", "M", "*"]),
        ([("AA", "Aa"), ("AA", "aa"), ("Aa", "aa")], ["AA", "Aa", "aa", "*"]),
    ],
)
def test_letter_case_parts_pooled_values_only_if_one_site_has_both(tmp_path, sites, values):
    paths = [table(tmp_path / f"{n}.csv", cycled(*own)) for n, own in enumerate(sites)]
    settings = statistics.drafted(ClassifierSettings(patient=False), paths[0])
    total = sum(
        statistics.contribution(settings, path, (n, 3), 10, Gate(), 0)
        for n, path in enumerate(paths)
    )
    pool = statistics.Pool(settings, total, 3, 0)
    assert list(pool.job_settings()["dictionary"]["c"]["values"]) == values


@pytest.mark.parametrize("words", [("ja", "nein"), ("TRUE", "FALSE"), (1, 0)])
def test_a_private_job_reads_yes_and_no_in_any_spelling(tmp_path, words):
    settings = in_private(clean := table(tmp_path / "a.csv", cycled("Yes", "No")))
    other = table(tmp_path / "b.csv", cycled(*words))
    found, expected = ([e.x for e in read(settings, path)] for path in (other, clean))
    assert np.array_equal(found, expected)


def test_a_mapping_may_give_a_decimal_for_a_word(tmp_path):
    settings = openly(clean := table(tmp_path / "a.csv", coded(AGES, 42.5)))
    other = table(tmp_path / "b.csv", coded(AGES, "<45"))
    (tmp_path / "b.mapping.toml").write_text('columns.c.values = { "<45" = 42.5 }')
    found, expected = ([e.x for e in read(settings, path)] for path in (other, clean))
    assert np.array_equal(found, expected)


def test_a_draft_asks_about_values_that_are_no_plain_numbers(tmp_path):
    path = table(tmp_path / "a.csv", [f"{age + 70:.0f}/{age + 20:.0f}" for age in AGES])
    assert "no plain numbers" in openly(path).dictionary["c"].note
