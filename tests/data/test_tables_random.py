"""Random tables in random dialects read back as they were written."""

import csv
import io
import random

import numpy as np
import pytest

from onert_train.data.tables import read_table, text

CLASSES = [["0", "1", "12"], ["sit", "walk fast", "é,;ü"], ['5" disk', "a.b", "two\nlines"], ["猫", "犬"]]


def spelled(rng, decimal, is_grouped):
    value = rng.choice([rng.gauss(0, 1), rng.gauss(0, 1e5), rng.randrange(3, 99)])
    cell = format(value, rng.choice([",.2f"] if is_grouped else ["", ".4f", ".5e"]))
    return float(cell.replace(",", "")), cell.translate(str.maketrans(".,", ",.")) if decimal == "," else cell


@pytest.mark.parametrize("seed", range(4))
def test_reads_back_what_was_written(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for _ in range(30):
        # Small blocks put their ends inside quotes, footers and runs of empty rows.
        monkeypatch.setattr(text, "_BLOCK_CHARACTERS", rng.choice([1, 100, 10_000]))
        width, decimal, is_grouped = rng.randint(1, 5), rng.choice(".,"), rng.random() < 0.2
        label_column, classes = rng.randint(0, width), rng.choice(CLASSES)
        has_header, margin = rng.random() < 0.6, [""] * rng.choice([0, 0, 2])
        out = io.StringIO()
        writer = csv.writer(
            out,
            delimiter=rng.choice(",;\t|"),
            lineterminator="\n",
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        )
        if rng.random() < 0.3:
            writer.writerows([["Readings of 3 May", *margin], []])
        names = [f"f{at}" for at in range(width)]
        if has_header:
            writer.writerow([*names[:label_column], "kind", *names[label_column:], *margin])
        features, labels, lines = [], [], []
        for _ in range(rng.randint(3, 12)):
            values, cells = zip(*(spelled(rng, decimal, is_grouped) for _ in range(width)), strict=True)
            features.append(values)
            labels.append(rng.choice(classes))
            lines.append(out.getvalue().count("\n") + 1)
            writer.writerow([*cells[:label_column], labels[-1], *cells[label_column:], *margin])
            out.write(rng.choices(["", "\n", "# checked\n"], [8, 1, 1])[0])
        if rng.random() < 0.3:
            writer.writerow(["End of export"])
        path, content = tmp_path / "table.csv", out.getvalue()
        encoding, newline = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), rng.choice(["\n", "\r\n", "\r"])
        path.write_text(content, encoding, newline=newline)

        table = read_table(path, label_column=label_column)

        assert table.features.tolist() == np.float32(features).tolist(), content
        assert [table.label_names[code] for code in table.labels] == labels, content
        assert [table.line_of(row) for row in range(len(lines))] == lines, content
        assert table.feature_names == (tuple(names) if has_header else ()), content
