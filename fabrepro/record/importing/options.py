"""How a table is to be read. The record keeps this beside the table."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

TABLE = "imported/table.csv"


class Imported(BaseModel):
    file: str
    # Whose results they are.
    credit: str = ""
    # From a name of the study to the table's heading, perhaps with ":unit".
    columns: dict[str, str] = {}
    # Values that every row has.
    constants: dict[str, str] = {}
    # From the table's words to the study's.
    words: dict[str, str] = {}
    decimal: Literal["", "point", "comma"] = ""

    @property
    def source(self) -> str:
        return self.file + f", by {self.credit}" * bool(self.credit)
