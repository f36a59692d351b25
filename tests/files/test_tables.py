import pytest

from simdist import ScenarioError
from simdist.files import tables


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tables.read_table(path, "some.key", ["name", "time_s"])

    return read


@pytest.mark.parametrize(
    "content",
    [
        "name,time_s\né,0.5\nb,1200\n",
        "name,time_s\r\né,0.5\r\nb,1200".encode("utf-8-sig"),
        "name,time_s\ré,0.5\rb,1200".encode("cp1252"),
        "name\ttime_s\né\t5E-01\nb\t1 200".encode("utf-16"),
        "name;time_s\né;0,5\nb;1.200",
        'name,time_s\né,0.5\nb,"1,200"',
        'name,time_s\né,"0,5"\nb,1200',
        ' Name , Time S ,\n é , 0.5 ,\n "b", 1200,',
        "Timings; first try\n\nname,time_s\né,0.5\n,\n\n# again\nname,time_s\nb,1200",
    ],
)
def test_every_dialect_reads_alike(read, content):
    table = read(content)
    assert table.columns == ("name", "time_s")
    assert [(row.cells["name"], row.number("time_s")) for row in table.rows] == [("é", 0.5), ("b", 1200)]


def test_a_row_knows_its_line(read):
    assert read("Title\nname,time_s\n\na,1").rows[0].where.endswith("table.csv:4")


@pytest.mark.parametrize("cell", ["1.200", "1,200", "nan", "inf", "1e999", "1_0", "3 ms", "1,2,3", "1 2", ""])
def test_a_doubtful_number_is_refused(read, cell):
    with pytest.raises(ValueError, match="time_s is"):
        read(f"name;time_s\na;{cell}").rows[0].number("time_s")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("1,2\n", "no header line"),
        ("name,time_s\n", "no rows"),
        ("name,ms\na,1", "time_s is missing; the header has name, ms"),
        ("name,time_s,time_s\na,1,2", "appears 2 times"),
        ("name,time_s\na,0,5", ":2: some.key: this row has 3 cells"),
        ("name,size,time_s\na,1", "this row has 2 cells"),
        ('name,time_s\n"a,1\nb,2\nc",3', "quotation mark"),
        (b"PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_a_broken_table_is_refused(read, content, cause):
    with pytest.raises(ScenarioError, match=cause):
        read(content)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ScenarioError, match=r"absent\.csv: some\.key: cannot be read"):
        tables.read_table(tmp_path / "absent.csv", "some.key", ["name"])


def test_a_huge_file_is_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 2**20)
    with pytest.raises(ScenarioError, match="limit of 1 MiB"):
        read("name,time_s\n" + "a,1\n" * 2**18)
