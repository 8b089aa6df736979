"""How a table is to be read. The record keeps this beside the table."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

TABLE = "imported/table.csv"
# Raise this with any change that can give a stored table other runs, and keep the earlier reading.
RULES = 2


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
    # Headings that are neither read nor checked.
    ignored: list[str] = []
    # The user has confirmed that the rows which fit no cell are of other set-ups, and are not misread.
    leave_out: bool = False
    # The rules under which the table was imported. Records of the first release do not say.
    rules: int = 1
    # A hidden file that holds the table until the import has moved it to its place.
    staged: str = ""

    @property
    def source(self) -> str:
        return f"{self.file}, by {self.credit}" if self.credit else self.file
