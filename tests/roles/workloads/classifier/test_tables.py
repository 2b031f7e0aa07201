import numpy as np
import pytest

from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles.check import check
from fedjury.roles.deployment.predict import predict
from fedjury.roles.workloads.classifier.completion import complete, sound
from fedjury.roles.workloads.classifier.reading import examples, unlabelled
from fedjury.roles.workloads.classifier.settings import ClassifierSettings
from tests.roles.sites import JOB, Sites, config_for, save_image, save_table

JOB_SETTINGS = {"label": "outcome", "patient": "patient"}


def visits(seed, count=300):
    """Ill if the marker is high or the patient smokes. Each patient has three visits."""
    random = np.random.default_rng(seed)
    rows = [["row id", "patient", "name", "marker", "smoker", "pressure", "outcome"]]
    for number in range(count):
        marker, smokes = round(random.normal(5000, 900), 1), random.random() < 0.3
        pressure = "" if number % 7 == 0 else round(random.normal(0.02, 0.003), 5)
        who = f"{seed}-{number // 3}"
        outcome = "ill" if marker > 5500 or smokes else "well"
        rows.append(
            [number, who, f"Name {who}", marker, "yes" if smokes else "no", pressure, outcome]
        )
    return rows


def test_sites_with_different_column_orders_learn_one_model(tmp_path):
    second = [["extra", *reversed(row)] for row in visits(1)]
    paths = [save_table(tmp_path / "a.csv", visits(0)), save_table(tmp_path / "b.csv", second)]
    sites = Sites(tmp_path, paths, JOB_SETTINGS)
    sites.run(4)
    assert sites.quality() > 0.92

    new = [
        ["Smoker", "Pressure", "Marker"],
        ["No", "", 3000],
        ["no", 0.02, "high"],
        ["yes", "", 3000],
    ]
    rows = predict(sites.configs[0], JOB, sites.spec, sites.model, [save_table(paths[1], new)])
    assert [row.get("prediction") for row in rows] == ["well", None, "ill"]
    assert rows[1]["input"].endswith("line 3")


def test_the_job_discloses_no_name_date_rare_value_or_count(tmp_path):
    rows = visits(0)
    rows[0] += ["ward", "seen", "Birth date"]
    for number, row in enumerate(rows[1:]):
        row += ["North", f"2024-05-0{number % 9 + 1}", 30000 + number % 50]
    rows[1][4] = rows[2][4] = rows[3][4] = "only cigars"
    spec = Sites(tmp_path, [save_table(tmp_path / "a.csv", rows)], JOB_SETTINGS).spec
    assert list(spec.settings["columns"]) == ["marker", "pressure", "smoker"]
    assert list(spec.settings["dictionary"]["smoker"]["values"]) == ["no", "yes", "*"]
    assert b"cigars" not in encode(spec)
    assert list(spec.settings["center"]) == [5120, 5 / 256, 0, 0, 0, 0, 0]
    assert list(spec.settings["spread"]) == [1024, 1 / 256, 1, 1, 1, 1, 1]


def test_a_row_becomes_the_vector_that_the_job_describes(tmp_path):
    settings = ClassifierSettings(
        classes=("well", "ill"),
        label="y",
        columns=("b", "kind", "a"),
        categories={"kind": (1, "x", "*")},
        shape=(5,),
        center=(0,),
        spread=(1,),
    )
    rows = [["a", "b", "kind", "y"], [1, 2, "1.0", "ILL"], ["", 4, "z", "well"], [5, 6, "", "ill"]]
    found = list(examples(settings, save_table(tmp_path / "t.csv", rows)))
    expected = [[2, 1, 0, 0, 1], [4, 0, 0, 1, np.nan], [6, 0, 0, 0, 5]]
    assert np.array_equal([example.x for example in found], expected, equal_nan=True)
    assert [example.y for example in found] == [1, 0, 1]


def test_a_job_must_say_whether_there_are_patients(tmp_path):
    with pytest.raises(FedjuryError, match="patient = false"):
        Sites(tmp_path, [save_table(tmp_path / "a.csv", visits(0))], {"label": "outcome"})


def second_sites_problems(tmp_path, rows):
    spec = Sites(tmp_path, [save_table(tmp_path / "a.csv", visits(0))], JOB_SETTINGS).spec
    return check(config_for(tmp_path, save_table(tmp_path / "b.csv", rows)), spec).problems


def test_check_lists_each_bad_row(tmp_path):
    rows = visits(1)
    rows[3][3], rows[5][6], rows[8][4], rows[9][1], rows[11][6] = "<5", "dead", "ex", "", ""
    problems = second_sites_problems(tmp_path, rows)
    expected = ["4: '<5'", "6: its class 'dead'", "9: the job has no category 'ex'"]
    expected += ["10: its 'patient' is empty", "12: its 'outcome' is empty"]
    assert len(problems) == len(expected)
    for problem, start in zip(problems, expected, strict=True):
        assert problem.startswith(f"{tmp_path / 'b.csv'}, line {start}")


@pytest.mark.parametrize("factor", [1000, 5])
def test_a_column_in_other_units_is_refused(tmp_path, factor):
    rows = visits(1)
    for row in rows[1:]:
        row[3] *= factor
    (problem,) = second_sites_problems(tmp_path, rows)
    assert "most values of 'marker' lie far outside" in problem


def test_a_column_that_is_wrong_in_every_row_hides_no_other_problem(tmp_path, monkeypatch):
    monkeypatch.setattr("fedjury.roles.data.table.BLOCK", 7 * 300)
    rows = visits(1, 900)
    for row in rows[1:]:
        row[3], row[4], row[5] = f"{row[3]} U/l", "ex", row[5] and row[5] * 1000
    rows[880][6], rows[890][6], rows[895][3] = "dead", "", 1e39
    rows[870] = rows[870][:2]
    problems = second_sites_problems(tmp_path, rows)
    assert len(problems) == 200
    for text in ("in the column 'marker' is not a number", "no category 'ex' for 'smoker'"):
        assert sum(text in problem for problem in problems) > 90
    once = ["line 871:", "line 881: its class 'dead'", "line 891: its 'outcome' is empty"]
    for text in (*once, "'marker' is too large", "most values of 'pressure'"):
        assert sum(text in problem for problem in problems) == 1, text


def test_a_table_of_bad_cells_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("fedjury.roles.data.table.BLOCK", 7 * 300)
    monkeypatch.setattr("fedjury.roles.data.problems.MAX_COUNTED", 250)
    rows = visits(1, 900)
    for row in rows[1:]:
        row[3] = "high"
    rows[880][6] = "dead"
    problems = second_sites_problems(tmp_path, rows)
    assert len(problems) == 200 and all("is not a number" in problem for problem in problems)


def test_missing_images_and_unknown_classes_hide_no_other_problem(tmp_path):
    save_image(tmp_path / "a.png", np.arange(64, dtype=np.uint8).reshape(8, 8))
    rows = [["file", "y"], *([f"{n}.png", "ill"] for n in range(250))]
    rows += [*(["a.png", f"class {n}"] for n in range(250)), ["a.png", ""]]
    settings = {"label": "y", "image": "file", "classes": ["ill", "well"], "patient": False}
    settings |= {"shape": [1, 8, 8], "center": [0.5], "spread": [0.25]}
    config = config_for(tmp_path, save_table(tmp_path / "list.csv", rows))
    problems = check(config, WorkloadSpec("classifier", "data", settings)).problems
    for text in ("there is no image", "is not among the job's", "line 502: its 'y' is empty"):
        assert any(text in problem for problem in problems), text


def test_a_column_of_numbers_that_are_too_large_is_named(tmp_path):
    rows = visits(1)
    for row in rows[1:]:
        row[3] = 1e39
    assert "line 2: '1e+39' in the column 'marker' is too large" in str(
        second_sites_problems(tmp_path, rows)
    )


def test_a_code_beyond_any_integer_can_be_drafted(tmp_path):
    rows = visits(0)
    for row in rows[1:30]:
        row[3] = 1e20
    spec = Sites(tmp_path, [save_table(tmp_path / "a.csv", rows)], JOB_SETTINGS).spec
    assert 1e20 in spec.settings["dictionary"]["marker"]["missing"]


def test_an_outcome_is_not_scaled_by_a_table_of_ragged_rows(tmp_path):
    header, *rows = visits(0)
    path = save_table(tmp_path / "a.csv", [header, *(row[:5] for row in rows)])
    spec = WorkloadSpec("regressor", "data", {"label": "marker", "patient": "patient"})
    assert "line 2: it has 5 cells" in check(config_for(tmp_path, path), spec).problems[0]


def test_each_column_outside_its_range_is_named(tmp_path):
    dictionary = {"marker": {"range": [0, 9]}, "pressure": {"range": [60, 200]}}
    settings = JOB_SETTINGS | {"classes": ["ill", "well"], "dictionary": dictionary}
    config = config_for(tmp_path, save_table(tmp_path / "a.csv", visits(0)))
    marker, pressure = check(config, WorkloadSpec("classifier", "data", settings)).problems
    assert "most values of 'marker'" in marker and "most values of 'pressure'" in pressure


def test_check_describes_sound_data(tmp_path):
    rows = visits(0)
    settings = JOB_SETTINGS | {"classes": ["ill", "well", "dead"]}
    config = config_for(tmp_path, save_table(tmp_path / "a.csv", rows))
    checked = check(config, WorkloadSpec("classifier", "data", settings))
    ill = sum(row[6] == "ill" for row in rows)
    assert checked.problems == ()
    assert checked.notes == (
        "Inputs: marker, pressure, smoker.",
        "Columns left out: row id, name.",
        "This site has no examples of: dead.",
    )
    assert checked.class_counts == {"ill": ill, "well": 300 - ill, "dead": 0}
    assert checked.train_examples + checked.test_examples == 300
    assert checked.parameters == 6 * 256 + 256 + 256 * 3 + 3


def completed(tmp_path, name, value, **settings):
    rows = [["x", name, "label"], *([n * 37 % 101, value(n), "ab"[n % 2]] for n in range(120))]
    draft = ClassifierSettings(**{"patient": False} | settings)
    return complete(draft, save_table(tmp_path / "t.csv", rows))


@pytest.mark.parametrize("name", ["EncounterID", "case_no", "VisitDate", "patient-id", "Last name"])
def test_identifiers_are_no_inputs(tmp_path, name):
    assert completed(tmp_path, name, lambda n: n // 5).columns == ("x",)


def test_a_rising_number_is_no_input_but_nitric_oxide_is(tmp_path):
    assert completed(tmp_path, "NO", lambda n: 1000 + 3 * n).columns == ("x",)
    assert completed(tmp_path, "NO", lambda n: n % 17).columns == ("NO", "x")


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        (lambda n: f"{50 + n / 10} kg", {}, "line 2: '50.0 kg'.*not a number"),
        (lambda n: "<5" if n % 3 else n, {}, "line 3: '<5'.*not a number"),
        (lambda n: "NA" if n else "P1", {"patient": "c"}, "line 3: its 'c' is empty or unknown"),
        (lambda n: "?" if n == 9 else n % 2, {"label": "c"}, "line 11: its 'c' is empty"),
        (lambda n: n % 7, {"categories": {"Label": ("a", "b")}}, "is the label"),
        (lambda n: n % 7, {"center": (1.0, 2.0)}, "give `columns`"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, value, settings, message):
    with pytest.raises(FedjuryError, match=message):
        path = tmp_path / "t.csv"
        list(sound(examples(completed(tmp_path, "c", value, **settings), path), path))


def test_one_sentinel_does_not_flatten_its_column(tmp_path):
    assert completed(tmp_path, "age", lambda n: 99999 if n == 3 else 30 + n % 40).spread[0] == 16


def test_arrays_cannot_stand_in_for_named_columns(tmp_path):
    np.savez(tmp_path / "a.npz", x=[[1, 2]], y=["a"])
    with pytest.raises(FedjuryError, match="by column name"):
        examples(completed(tmp_path, "c", lambda n: n % 7), tmp_path / "a.npz")


def test_rows_that_are_empty_or_absurd_get_no_prediction(tmp_path):
    settings = completed(tmp_path, "c", lambda n: n % 7)
    rows = [["id", "x", "c"], [1, 50, 3], [2, 5e7, 3], [3, "", ""]]
    found = unlabelled(settings, save_table(tmp_path / "new.csv", rows))
    assert [type(item).__name__ for item in found] == ["Example", "Problem", "Problem"]
