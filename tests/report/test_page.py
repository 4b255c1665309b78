"""What the page says, read back from its HTML."""

import re
from dataclasses import replace
from html import unescape

import numpy as np
import pytest

from onert_train.ir.errors import FileError
from onert_train.report import write_report
from onert_train.report.axes import epoch_axis, linear_axis, log_axis
from tests.report.runs import MARKUP, RUNS, ordinary


@pytest.fixture
def page(tmp_path):
    def written(run):
        write_report(run, tmp_path / "run.html")
        return (tmp_path / "run.html").read_text("utf-8")

    return written


def words(html):
    return unescape(re.sub(r"(<[^>]*>)+", "|", html.partition("<body>")[2]))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("ordinary", "|Accuracy|87.29%|from 41.25%|46.04 points better|"),
        ("ordinary", "|Loss|0.3904|from 1.912|1.522 better|"),
        ("ordinary", "the weights of epoch 6 were restored"),
        ("ordinary", "|Planned|6.0 MiB|Budget|8.0 MiB|Peak resident|61.0 MiB|activations|5.1 MiB|85%|"),
        ("twenty classes", "3 epochs, from epoch 8"),
        ("regression", "|Loss, log scale|"),
        ("regression", "|Total|4.1 s|Median epoch|20 ms|"),
        ("diverged", "|Accuracy|NaN|from 41.25%|not finite|"),
        ("diverged", "|28.71 points worse|"),
        ("diverged", "left out, first in epoch 3."),
        ("diverged", "there is no prediction for 480 samples."),
        ("hostile", MARKUP),
        ("hostile", r"bad \udcff byte\x1b[2J\u202e"),
    ],
)
def test_the_page_says(page, case, expected):
    assert expected in words(page(RUNS[case]))


def test_rows_are_true_classes(page):
    before, after = np.array([[5, 5], [10, 0]]), np.array([[9, 1], [3, 7]])
    text = words(
        page(replace(ordinary(), classes=["cat", "dog"], confusion_before=before, confusion_after=after))
    )
    assert "|After|cat|dog|cat|9|1|dog|3|7|" in text
    assert "|cat|10|50.0%|90.0%|33.3%|75.0%|dog|10|0.0%|70.0%|0.0%|87.5%|" in text


def test_many_classes_show_their_worst(page):
    after = np.eye(1000, dtype=np.int64) * 10
    after[700, 3], after[5, 900] = 30, 2
    html = page(ordinary(500, 1000, confusion_before=np.diag(after.sum(1)), confusion_after=after))
    assert re.search(r"Share of class\|class 700\|class 3\|0\|30\|75.0%\|class 5\|class 900\|", words(html))
    assert "|Precision after|class 700|" in words(html)
    assert len(html) < 200_000


def test_a_matrix_of_other_classes_is_not_compared(page):
    text = words(page(ordinary(confusion_before=np.eye(3, dtype=np.int64))))
    assert "Recall after" in text and "Recall before" not in text


def test_a_failed_write_names_the_file(tmp_path):
    with pytest.raises(FileError, match=r"run\.html"):
        write_report(RUNS["empty"], tmp_path / "absent" / "run.html")


def test_axes_end_on_round_numbers():
    def labels(axis):
        return [label for _, label in axis.ticks]

    assert labels(linear_axis(0.03, 0.3)) == ["0.0", "0.1", "0.2", "0.3"]
    assert labels(linear_axis(0.91, 1, percent=True)) == ["90%", "92%", "94%", "96%", "98%", "100%"]
    assert labels(linear_axis(1, 1, percent=True))[-1] == "100%"
    assert labels(log_axis(0.02, 7)) == ["0.01", "0.1", "1", "10"]
    assert labels(epoch_axis(0, 2)) == ["0", "1", "2"]


def test_an_axis_holds_any_range_with_distinct_labels():
    random = np.random.default_rng(0)
    for _ in range(2000):
        low = random.choice([-1, 0, 1]) * 10 ** random.uniform(-45, 38)
        high = low + random.choice([0, 1, abs(low)]) * 10 ** random.uniform(-9, 2)
        axis = linear_axis(low, high)
        assert -1e-6 <= axis.position(low) <= axis.position(high) <= 1 + 1e-6
        assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 7
