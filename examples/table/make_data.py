"""Write three sites' exports of the Wisconsin breast cancer data (Wolberg, Street and
Mangasarian, UCI). The patient numbers are row numbers."""

import csv
import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer


def make_data(folder: Path) -> list[Path]:
    data = load_breast_cancer()
    header = ["patient", *data.feature_names, "diagnosis"]
    rows = [
        [f"P{number}", *map(str, values), data.target_names[target]]
        for number, (values, target) in enumerate(zip(data.data, data.target, strict=True))
    ]
    # Three ways of saving a table, which all read alike.
    with_commas = [[cell.replace(".", ",") for cell in row] for row in rows[1::3]]
    exports = {
        "site-0.csv": (",", [header, *rows[::3]]),
        "site-1.csv": (";", [["Pathology export"], [], header, *with_commas]),
        "site-2.tsv": ("\t", [row[::-1] for row in (header, *rows[2::3])]),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (separator, lines) in exports.items():
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows(lines)
    return [folder / name for name in exports]


if __name__ == "__main__":
    print(*make_data(Path(sys.argv[1])), sep="\n")
