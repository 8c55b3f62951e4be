"""CSV files in and out."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from clipviz.errors import ClipvizError

# A spreadsheet runs a cell that starts with one of these. A leading apostrophe keeps it text.
_FORMULA = r"'*[=+\-@\t\r]"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ClipvizError(f"{path} does not exist.") from None
    except UnicodeDecodeError:
        raise ClipvizError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def distinct_lines(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))


def read_table(path: Path, required: Sequence[str]) -> pd.DataFrame:
    """Every cell as text, indexed by line number. The header is the first line that names the required columns."""
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
        except csv.Error as error:
            raise ClipvizError(f"{path}, line {reader.line_num}: {error}.") from None
        for line, row in rows[:20]:
            header = [name if (name := _plain(cell)) in required else cell.strip() for cell in row]
            if set(required) <= set(header):
                return _table(path, header, {number: row for number, row in rows if number > line})
    raise ClipvizError(f"{path} needs a header line with the columns {', '.join(required)}.")


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which no text runs as a spreadsheet formula. `read_table` gives the text back unchanged."""
    safe = table.apply(lambda column: column if pd.api.types.is_numeric_dtype(column) else _guard(column))
    return safe.to_csv(index=False, header=_guard(pd.Series(table.columns)).tolist(), lineterminator="\n")


def _guard(text: pd.Series) -> pd.Series:
    return text.astype(str).str.replace(f"^({_FORMULA})", r"'\1", regex=True)


def _unguard(text: pd.Series) -> pd.Series:
    return text.str.replace(f"^'({_FORMULA})", r"\1", regex=True)


def _plain(column_name: str) -> str:
    return "_".join(column_name.lower().split())


def _table(path: Path, header: list[str], rows: dict[int, list[str]]) -> pd.DataFrame:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ClipvizError(f"{path} has two columns named {repeated[0]}.")
    for line, row in rows.items():
        if any(cell.strip() for cell in row[len(header) :]):
            raise ClipvizError(f"{path}, line {line}: {len(row)} cells under a header of {len(header)}.")
    cells = [(row + [""] * len(header))[: len(header)] for row in rows.values()]
    table = pd.DataFrame(cells, index=list(rows), columns=_unguard(pd.Series(header)), dtype=str)
    return table.loc[:, table.columns != ""].apply(lambda column: _unguard(column.str.strip()))
