"""A column of dates filters as its ISO form does, however it is spelled."""

import json
import operator
from datetime import datetime

import pytest

from gen_plugins import Trie
from tests.catalog.test_attributes import ids, read_cells
from tests.oracles import refused

TIMES = [datetime(2024, 3, 5, 9, 30), datetime(2024, 11, 20, 23, 59), datetime(2023, 7, 14)]
OPERATORS = {
    f"${n}": getattr(operator, n.replace("te", "e")) for n in "lt lte gt gte eq ne".split()
}


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M+09:00",
        "%m/%d/%Y",
        "%d/%m/%y",
        "%d.%m.%Y %H:%M",
        "%m-%d-%Y %I:%M %p",
        "%Y/%m/%d",
        "%d-%b-%y",
        "%d %B %Y",
        "%A, %B %d, %Y",
        "%a %b %d %Y %H:%M:%S GMT+0100 (Central European Time)",
    ],
)
def test_a_date_alone_means_that_whole_day(tmp_path, form):
    trie = read_cells(tmp_path, [*(time.strftime(form) for time in TIMES), "N/A"])
    for name, holds in OPERATORS.items():
        expected = [n for n, time in enumerate(TIMES) if holds(time.date(), TIMES[0].date())]
        assert ids(trie, {"x": {name: "2024-03-05"}}) == expected + [3] * (name == "$ne")
    assert ids(trie, {"x": {"$in": ["2024-11-20", "2023-07-14", None]}}) == [1, 2, 3]


def test_times_keep_their_zone_and_json_has_dates_too(tmp_path):
    rows = [{"code": [1], "x": "5 Mar 2024 09:30 GMT+0100"}, {"code": [2], "x": ""}]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    trie = Trie.from_catalog(path, attribute="x")
    assert (ids(trie, {"x": "2024-03-05T08:30Z"}), ids(trie, {"x": None})) == ([0], [1])


@pytest.mark.parametrize(
    ("cells", "format", "first"),
    [
        (["3/5/2024", "1/2/2024 10:00"], "%d/%m/%Y", "2024-05-03"),
        (["3/5/2024", "2024-01-01"], "%m/%d/%Y", "2024-03-05"),
        (["20240305", "20240101"], "%Y%m%d", "2024-03-05"),
        (["05.03.24", "01.01.24"], "%d.%m.%y", "2024-03-05"),
        (["10/12/14", "6/8/10"], "", "10/12/14"),
        (["1.2.10", "1.2.11"], None, "1.2.10"),
        (["May", "March"], None, "May"),
    ],
)
def test_the_format_settles_a_column(tmp_path, cells, format, first):
    assert ids(read_cells(tmp_path, cells, date_format=format), {"x": first}) == [0]


@pytest.mark.parametrize(
    ("cells", "format", "message"),
    [
        (["3/5/2024", "1/1/2024"], None, "day or the month first in '3/5/2024'.*--date-format"),
        (["13/5/2024", "5/13/2024"], None, "'13/5/2024' and '5/13/2024'"),
        (["3/5/2024", "5/13/2024"], "%d/%m/%Y", "does not fit --date-format: see '5/13/2024'"),
        (["3/5/2024", "soon"], "%d/%m/%Y", "'soon' is none"),
        (["123456", "2024"], "%Y%m%d", "no --attribute has dates"),
        (["a", "b"], "%d/%m/%Y", "no --attribute has dates"),
        (["3/5/2024"], "DD/MM/YYYY", "such as %d/%m/%Y"),
    ],
)
def test_what_is_unclear_names_the_flag(tmp_path, cells, format, message):
    with refused(message):
        read_cells(tmp_path, cells, date_format=format)


@pytest.mark.parametrize(
    ("stored", "test", "message"),
    [
        (["3/5/2024", "11/20/2024"], {"$gte": "2024-06-01"}, "'11/20/2024', which is not an ISO"),
        (["3/5/2024", "11/20/2024"], {"$ne": "2024-03-05"}, "not an ISO 8601 date"),
        (["2024-03-05", "soon"], {"$lt": "2024-06-01T10:00"}, "'soon', which is not an ISO"),
        (["3/5/2024", "11/20/2024"], {"$gte": "6/1/2024"}, "write '6/1/2024' for x in ISO"),
        (["2024-03-05", "2024-11-20"], {"$ne": "3/5/2024"}, "write '3/5/2024' for x in ISO"),
    ],
)
def test_dates_are_never_compared_as_text(stored, test, message):
    with refused(message):
        Trie.from_sequences([[1], [2]], attributes={"x": stored}).filter(where={"x": test})
