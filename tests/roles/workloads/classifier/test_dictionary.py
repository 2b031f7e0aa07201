"""A table's columns are read as what they are, or the site is told what to write."""

import datetime
import re
import tomllib

import msgspec
import numpy as np
import openpyxl
import polars as pl
import pytest

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.check import check
from fedjury.roles.data.examples import content_of
from fedjury.roles.data.job_file import job_file
from fedjury.roles.data.mapping import toml
from fedjury.roles.deployment.predict import as_csv, predict
from fedjury.roles.runtime.workspace import Workspace
from fedjury.roles.workloads.classifier import reading
from fedjury.roles.workloads.classifier.completion import complete, sound
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from tests.roles.sites import JOB, Sites, config_for, save_table

COUNT = 400


def save(path, **columns):
    return save_table(path, [list(columns), *zip(*columns.values(), strict=True)])


def drafted(tmp_path, values, name="c", **settings):
    """Beside a plain column `x`."""
    numbers = range(len(values))
    columns = {"x": [n * 37 % 101 for n in numbers], "label": ["ab"[n % 2] for n in numbers]}
    path = save(tmp_path / "t.csv", **columns, **{name: values})
    return complete(ClassifierSettings(patient=False, **settings), path)


def read(settings, path):
    return list(sound(reading.examples(settings, path), path))


def trained(tmp_path, **columns):
    sites = Sites(tmp_path, [save(tmp_path / "t.csv", **columns)], {"patient": False})
    sites.run(4)
    return sites


def answers(sites, path):
    return predict(sites.configs[0], JOB, sites.spec, sites.model, [path])


def clinic(seed=0):
    random = np.random.default_rng(seed)
    creatinine, sex = random.normal(88, 20, COUNT).round(), random.integers(2, size=COUNT)
    return {
        "age": random.integers(30, 80, COUNT).tolist(),
        "cholesterol": random.normal(240, 45, COUNT).round().tolist(),
        "creatinine": creatinine.tolist(),
        "sex": [("Female", "Male")[k] for k in sex],
        "st depression": random.exponential(1, COUNT).round(1).tolist(),
        "label": [("well", "ill")[int(v > 90)] for v in creatinine],
    }


@pytest.mark.parametrize("mark", ["1", "x", "yes", "7.5"])
def test_a_mark_or_nothing_decides_the_label(tmp_path, mark):
    marked = np.arange(COUNT) % 3 == 0
    noise = np.random.default_rng(0).normal(size=COUNT).round(4)
    sites = trained(tmp_path, m=np.where(marked, mark, ""), n=noise, label=marked.astype(int))
    rows = answers(sites, save(tmp_path / "new.csv", m=[mark, ""], n=[0, 0]))
    assert rows[0]["p(1)"] > 0.9 > 0.1 > rows[1]["p(1)"]


@pytest.mark.parametrize(
    "values",
    [
        ("0042", "042", "42"),
        ("1", "2", "3a", "3b", "4"),
        ("250.0", "250.00", "E11.9", "V10"),
        ("AA", "Aa", "aa"),
        ("0", "1", "2", ">=3"),
        ("I", "II", "III", "none"),
        tuple(f"{n:04}" for n in range(5, 1500, 50)),
    ],
)
def test_codes_and_stages_are_categories_and_never_merge(tmp_path, values):
    settings = drafted(tmp_path, values * 12)
    assert set(settings.dictionary["c"].values) == set(values)
    x = np.array([example.x for example in read(settings, tmp_path / "t.csv")])
    assert x[:, : len(values)].sum(0).tolist() == [12] * len(values)


@pytest.mark.parametrize("code", [-999, 999, 99.9, -1, 5000])
def test_a_code_for_unknown_is_no_measurement(tmp_path, code):
    potassium = np.random.default_rng(0).normal(4.3, 0.5, 2000).round(2)
    label = (potassium > 4.3).astype(int)
    potassium[::20] = code
    sites = trained(tmp_path, k=potassium, label=label)
    assert set(sites.spec.settings["dictionary"]["k"]["missing"]) == {0, code}
    assert sites.quality() > 0.95


@pytest.mark.parametrize(
    "name",
    ["patient_nbr", "hospital number", "phone", "Tel. phone", "NHS No.", "PatientID", "Fallnummer",
     "e-mail", "redcap_event_name", "Aufnahmedatum", "Patient #", "MRN (hashed)", "USUBJID",
     "__index_level_0__", "id_patient", "Patient code", "contact number"],
)  # fmt: skip
def test_what_names_a_patient_is_no_input(tmp_path, name):
    assert drafted(tmp_path, [n * 7919 % 1000 for n in range(120)], name).columns == ("x",)


@pytest.mark.parametrize(
    "name", ["FeNO", "exhaled NO", "copy number", "uric acid", "number of pills"]
)
def test_a_measurement_with_a_like_name_is_one(tmp_path, name):
    assert name in drafted(tmp_path, [n * 7919 % 60 for n in range(120)], name).columns


@pytest.mark.parametrize(
    "value",
    [
        lambda n: 45000 + n * 7919 % 700,
        lambda n: 45000.25 + n * 7919 % 700,
        lambda n: f"{n % 28 + 1:02}.10.2023",
        lambda n: 4_100_000_001 + n * 7919 % 9973 * 10,
        lambda n: f"+49 30 {n * 7919 % 9973}",
        lambda n: 20230101 + n % 28,
    ],
)
def test_dates_and_long_numbers_are_left_out_with_a_question(tmp_path, value):
    settings = drafted(tmp_path, [value(n) for n in range(120)], "seen")
    assert settings.columns == ("x",)
    assert settings.dictionary["seen"].note.endswith(("?", "days."))


def follow(problem, path):
    """Write the lines that a message gives."""
    lines = re.findall(r"`([^`]+ = [^`]+)`", problem)
    assert str(path.with_suffix(".mapping.toml")) in problem
    path.with_suffix(".mapping.toml").write_text("\n".join(["[columns]", *lines]))


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("creatinine", lambda v: v / 88.4),
        ("cholesterol", lambda v: v / 38.67),
        ("age", lambda v: v * 12),
        ("sex", lambda v: v[0]),
    ],
)
@pytest.mark.parametrize("rare", ["Male", "Diverse"])
def test_a_site_in_other_terms_is_told_the_line_that_mends_it(tmp_path, column, change, rare):
    own = clinic()
    own["sex"][0] = rare
    settings = complete(ClassifierSettings(patient=False), save(tmp_path / "a.csv", **own))
    clean = clinic(1)
    other = save(tmp_path / "b.csv", **clean | {column: list(map(change, clean[column]))})
    with pytest.raises(FedjuryError, match=column) as refusal:
        read(settings, other)
    follow(str(refusal.value), other)
    expected = [example.x for example in read(settings, save(tmp_path / "c.csv", **clean))]
    assert np.allclose([example.x for example in read(settings, other)], expected, rtol=1e-5)


def test_one_row_in_other_terms_gets_no_prediction(tmp_path):
    own = clinic()
    own["sex"][0] = "Diverse"
    sites, rows = trained(tmp_path, **own), {name: own[name][1:2] * 5 for name in own}
    rows["creatinine"][1], rows["sex"][2], rows["age"][3], rows["sex"][4] = 1.1, "M", -999, "Other"
    found = answers(sites, save(tmp_path / "new.csv", **rows))
    named = [re.search(r"'(creatinine|sex|age)'|$", row.get("problem", ""))[1] for row in found]
    assert named == [None, "creatinine", "sex", "age", None]


def test_a_sites_own_words_do_not_vanish_among_the_rare_ones(tmp_path):
    settings = drafted(tmp_path, ["woman", "man"] * 60 + ["diverse"])
    other = save(tmp_path / "b.csv", x=range(60), c=["weiblich", "man"] * 30, label="ab" * 30)
    with pytest.raises(FedjuryError, match=r"has 'weiblich'.*never 'woman'"):
        read(settings, other)


def test_zero_throughout_is_unknown_and_is_named(tmp_path):
    spec = Sites(tmp_path, [save(tmp_path / "a.csv", **clinic())], {"patient": False}).spec
    zeros = save(tmp_path / "b.csv", **clinic(1) | {"cholesterol": [0] * COUNT})
    checked = check(config_for(tmp_path, zeros), spec)
    assert "cholesterol is empty or 0 in every row" in " ".join(checked.notes)

    short = {"columns": ["cholesterol"], "center": [240], "spread": [64], "patient": False}
    [problem] = check(
        config_for(tmp_path, zeros), WorkloadSpec("classifier", "data", short)
    ).problems
    assert "`cholesterol = { missing = [0] }`" in problem


def test_a_value_outside_the_dictionarys_range_is_named_by_its_line(tmp_path):
    own = clinic()
    own["age"][6] = 150
    settings = {"patient": False, "dictionary": {"age": {"range": [0, 120], "unit": "years"}}}
    config = config_for(tmp_path, save(tmp_path / "a.csv", **own))
    [problem] = check(config, WorkloadSpec("classifier", "data", settings)).problems
    assert (
        "line 8: '150' in the column 'age' is outside the job's range of 0 to 120 years" in problem
    )


def test_every_input_gets_a_row_even_if_it_says_total(tmp_path):
    kinds = ["Partial", "Total", "None"]
    sites = trained(tmp_path, kind=kinds * 40, n=list(range(7)) * 17 + [3], label=[0, 1, 0] * 40)
    rows = answers(sites, save(tmp_path / "new.csv", kind=["None", "Partial", "Total"], n=[1] * 3))
    assert [row["prediction"] for row in rows] == ["0", "0", "1"]
    rows = answers(sites, save(tmp_path / "new.csv", id=[1, "Sum"], kind=["None", ""], n=[1, 1]))
    assert ["problem" in row for row in rows] == [False, True]


def test_five_flags_and_no_patient_are_split_as_asked(tmp_path):
    flags = np.random.default_rng(0).random((2000, 5)) < 0.1
    columns = {f"f{k}": np.where(flags[:, k], "yes", "no") for k in range(5)}

    def sides(count):
        rows = {name: column[:count] for name, column in columns.items()}
        path = save(tmp_path / f"{count}.csv", **rows, label=flags[:count, 0].astype(int))
        sites = Sites(tmp_path, [path], {"patient": False})
        data = sites.workers[0].workspace.load(sites.spec, JOB).data
        return [sorted(map(bytes, data.contents[data.unseen(s)])) for s in (data.train, data.test)]

    train, test = sides(2000)
    assert len(test) == pytest.approx(400, abs=20)
    commonest = max(set(test), key=test.count)
    assert train.count(commonest) == pytest.approx(4 * test.count(commonest), rel=0.02)
    fewer = sides(1999)
    assert sum(a != b for a, b in zip(fewer, (train, test), strict=True)) == 1


def as_xlsx(path, columns):
    book = openpyxl.Workbook()
    book.active.append(["Codebook"])
    sheet = book.create_sheet("Export")
    for row in (["Cardiology, May"], [], [*columns, "seen"]):
        sheet.append(row)
    for row in zip(*columns.values(), strict=True):
        sheet.append([*row, datetime.date(2024, 5, 1)])
    book.save(path.with_suffix(".xlsx"))
    return path.with_suffix(".xlsx")


def as_parquet(path, columns):
    pl.DataFrame(columns | {"nested": [[1]] * COUNT}).write_parquet(path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


def as_german(path, columns):
    names = ["Alter", "Cholesterin", "Kreatinin (µmol/l)", "Geschlecht", "ST", "Befund"]
    rows = [names, *zip(*columns.values(), strict=True)]
    text = "\r\n".join(";".join(str(cell).replace(".", ",") for cell in row) for row in rows)
    path.write_bytes(text.replace("Female", "w").replace("Male", "m").encode("cp1252"))
    lines = dict(zip(columns, names, strict=True))
    lines["sex"] = {"name": "Geschlecht", "values": {"w": "Female", "m": "Male"}}
    mapping = f'encoding = "cp1252"\ncolumns = {toml(lines)}'
    path.with_suffix(".mapping.toml").write_text(mapping, "utf-8")
    return path


def as_r(path, columns, separator=" "):
    rows = [
        list(columns),
        *([str(n), *row] for n, row in enumerate(zip(*columns.values(), strict=True))),
    ]
    quoted = [[f'"{cell}"' if isinstance(cell, str) else str(cell) for cell in row] for row in rows]
    path.write_text("\n".join(map(separator.join, quoted)))
    return path


def as_redcap(path, columns):
    more = {"record_id": range(COUNT), "redcap_event_name": ["baseline_arm_1"] * COUNT}
    return save(path, **more, **columns, labs_complete=[2, 0] * (COUNT // 2))


@pytest.mark.parametrize(
    "write", [as_xlsx, as_parquet, as_german, as_r, lambda *a: as_r(*a, ","), as_redcap]
)
def test_an_export_gives_the_clean_files_job_and_examples(tmp_path, write):
    clean, export = save(tmp_path / "a.csv", **clinic()), write(tmp_path / "b.csv", clinic())
    one, other = (complete(ClassifierSettings(patient=False), path) for path in (clean, export))
    assert one.entries == other.entries
    assert list(map(content_of, read(one, export))) == list(map(content_of, read(one, clean)))


def test_without_its_mapping_an_export_is_told_what_to_write(tmp_path):
    settings = complete(ClassifierSettings(patient=False), save(tmp_path / "a.csv", **clinic()))
    mapping = as_german(tmp_path / "b.csv", clinic()).with_suffix(".mapping.toml")
    mapping.unlink()
    with pytest.raises(FedjuryError, match=r'b\.mapping\.toml: encoding = "cp1252"'):
        read(settings, tmp_path / "b.csv")
    mapping.write_text('encoding = "cp1252"')
    with pytest.raises(FedjuryError, match=r'`age = "NAME"`.*\[columns\].*\'Alter\''):
        read(settings, tmp_path / "b.csv")
    mapping.write_text('[columns]\nage = { nam = "Alter" }')
    with pytest.raises(FedjuryError, match=r"mapping\.toml: mend it.*`nam`"):
        read(settings, tmp_path / "b.csv")


def notes_of(ill):
    return f"Seen today. {'No fever, but' if ill % 2 else 'Fever, but no'} cough since day {ill}."


def test_a_text_column_and_a_folder_of_texts_are_learnt(tmp_path):
    texts, labels = [notes_of(n) for n in range(200)], [n % 2 for n in range(200)]
    table = save(tmp_path / "t.csv", report=texts, label=labels)
    for n, (text, label) in enumerate(zip(texts, labels, strict=True)):
        (tmp_path / f"texts/{label}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"texts/{label}/{n}.txt").write_text(text)
    column = {"patient": False, "dictionary": {"report": {"type": "text"}}}
    for path, settings in ((table, column), (tmp_path / "texts", {})):
        sites = Sites(tmp_path, [path], settings)
        sites.run(2)
        assert sites.quality() == 1


def test_a_drafted_job_file_asks_its_doubts_and_gives_the_same_job(tmp_path):
    own = clinic() | {'say "µ"\x1b': [45000 + n % 90 for n in range(COUNT)]}
    path, given = save(tmp_path / "a.csv", **own), {"patient": False}
    whole = msgspec.to_builtins(complete(ClassifierSettings(**given), path))
    added = {key: whole[key] for key in ("classes", "dictionary", "center", "label")}
    text = job_file({"rounds": 3, "settings": given}, added)
    assert "# Does 0 mean unknown?" in text
    assert "spreadsheet's dates" in text
    again = WorkloadSpec("classifier", "absent", tomllib.loads(text)["settings"])
    settings = Workspace(config_for(tmp_path, path)).complete(again).settings
    assert [settings[key] for key in ("columns", "center", "spread")] == [
        list(whole[key]) for key in ("columns", "center", "spread")
    ]


def test_jobs_that_read_alike_decode_once_until_a_file_changes(tmp_path, monkeypatch):
    path = save(tmp_path / "a.csv", **clinic())
    workspace, reads, examples = Workspace(config_for(tmp_path, path)), [], reading.examples
    monkeypatch.setattr(reading, "examples", lambda *a: reads.append(a) or examples(*a))
    drafts = ({}, {"learning_rate": 0.5, "hidden": [4]}, {"ignore": ["age"]})
    specs = [
        workspace.complete(WorkloadSpec("classifier", "data", {"patient": False} | own))
        for own in drafts
    ]
    for spec in specs * 6:
        workspace.load(spec, JOB, refresh=True)
    assert len(reads) == 2
    path.with_suffix(".mapping.toml").write_text("[columns]\nage = { offset = 1 }")
    ages = workspace.load(specs[0], JOB, refresh=True).data.x[:, 0]
    assert ages.tolist() == [age + 1 for age in clinic()["age"]]


def test_a_class_name_cannot_drive_the_terminal_that_shows_the_predictions():
    assert as_csv([{"p(\x1b[2J)": "a\x9b\u202eb"}]) == '"p(\\x1b[2J)"\n"a\\x9b\\u202eb"\n'


def test_a_spreadsheets_numbers_are_numbers_but_its_text_may_be_ambiguous(tmp_path):
    settings = drafted(tmp_path, [1.5, 2.5] * 9)
    for write in (as_xlsx, as_parquet):
        rows = {"x": [5] * COUNT, "label": ["a"] * COUNT}
        found = read(settings, write(tmp_path / "b", rows | {"c": [1.234] * COUNT}))
        assert found[0].x[0] == np.float32(1.234)
        with pytest.raises(FedjuryError, match=r"may mean 1\.234 or 1234"):
            read(settings, write(tmp_path / "b", rows | {"c": ["1.234"] * COUNT}))


@pytest.mark.parametrize("entry", [{"type": "Number"}, {"range": [5, 1]}, {"units": "mg"}])
def test_a_mistake_in_the_dictionary_names_its_column(tmp_path, entry):
    spec = WorkloadSpec("classifier", "data", {"dictionary": {"a": {}, "age": entry}})
    assert "dictionary['age']" in check(config_for(tmp_path, tmp_path), spec).problems[0]


def test_single_rows_in_another_coding_or_unit_get_no_answer(tmp_path):
    dictionary = {
        "creatinine": {"center": 96, "spread": 64},
        "nyha": {"values": ["I", "II", "III", "*"]},
    }
    columns = clinic() | {"nyha": ["I", "II", "III", "I"] * (COUNT // 4)}
    path = save(tmp_path / "t.csv", **{name: columns[name] for name in (*dictionary, "label")})
    sites = Sites(tmp_path, [path], {"patient": False, "dictionary": dictionary})
    new = save(tmp_path / "new.csv", creatinine=[120, 120, 120, 1.36], nyha=["I", "IV", "3", "I"])
    listed, rare, coded, converted = (row.get("problem") for row in answers(sites, new))
    assert (listed, rare) == (None, None)
    assert "is a number where the job has words" in coded
    assert "check its unit" in converted
