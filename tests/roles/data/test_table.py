import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjury.roles.data.problems import DataError
from fedjury.roles.data.table import Table

CLEAN = "name,dose,cost\nann,1.5,1200\nbob,-2.25,\n"


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = Table(path, ["name"]).rows()
    return [(row.text("name"), row.number("dose"), row.number("cost")) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n") + ",,,\n",
        CLEAN + "Total,-0.75,1200\n",
        'Doses, "May\n\nName,Ward 3\n' + CLEAN,
        "```\n" + CLEAN + "```\n",
        "name,dose,cost\nann,1.5,1200\n\n  \n\ufeffname,dose,cost\nbob,-2.25,n/a",
        "sep=;\n COST ;Dose;Name\n1.200;1,5;ann\n;-2,25;bob\n",
        "name;dose;cost\nann;1,5;1\u00a0200\nbob;−2,25;NA\n",
        'name,dose,cost\nann,15e-1,"1,200"\nbob,(2.25),\n',
        ',name,dose,cost,note\n0,ann,１.５,1200.0,"a,\nb"\n1,bob,2.25-,,\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    assert read(tmp_path / "t.csv", content) == [("ann", 1.5, 1200), ("bob", -2.25, None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("name,dose,cost\n", "no rows"),
        ("nom,dose,cost\na,1,2\n", "no column 'name'.*'nom'"),
        ("name,dose,Dose,cost\na,1,2,3\n", "two columns are named 'dose'"),
        ("name,dose,cost\na,1,5,2\n", "line 2: it has 4 cells"),
        ("name,dose,cost\n\na,1\n", "line 3: it has 2 cells"),
        ('name,dose,cost\n"a,1,2\nb,1,2\n', "line 2: it is not valid CSV"),
        ("name,dose,cost\na,#DIV/0!,2\n", "line 2: '#DIV/0!' in the column 'dose' is not a number"),
        ("name,dose,cost\na,1_0,2\n", "not a number"),
        ("name,dose,cost\na,1e999,2\n", "too large"),
        ("name;dose;cost\na;1,234;2\n", "may mean 1234 or 1.234"),
        ("name,dose,cost\na,0.5,12.500\nb,0.5,900\n", "may mean 12.5 or 12500"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        pytest.param("name," + "x" * (5 << 20), "longer than", id="endless line"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path / "t.csv", content)


def test_three_decimals_are_decimals_in_a_plain_file(tmp_path):
    assert read(tmp_path / "t.csv", "name,dose,cost\na,1.234,5\n") == [("a", 1.234, 5)]


def test_a_count_with_a_separator_is_thousands(tmp_path):
    (tmp_path / "t.csv").write_text("n;m\n1.234;12,0\n")
    (row,) = Table(tmp_path / "t.csv", ["n"]).rows()
    assert (row.integer("n"), row.integer("m")) == (1234, 12)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text('ab1.,;"\n\r\t\0 -e()', max_size=40))
def test_any_content_gives_rows_or_a_message_that_names_the_file(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    try:
        assert read(path, CLEAN + text)[0][0] == "ann"
    except DataError as error:
        assert str(error).startswith(str(path))
