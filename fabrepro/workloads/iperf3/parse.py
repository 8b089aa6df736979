"""Parse the output of iperf3 or iperf 2, of any version and format."""

from __future__ import annotations

import re

from fabrepro.core import text
from fabrepro.workloads.iperf3.iperf2_output import read_iperf2, split_by_tool
from fabrepro.workloads.iperf3.json_output import distinct, read_document, split_documents
from fabrepro.workloads.iperf3.result import NOT_IPERF3, Result
from fabrepro.workloads.iperf3.text_output import read_text

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def parse_output(data: bytes) -> list[Result]:
    """Return one result for each distinct test, in order. Bad input gives one failed result."""
    output = log_text(data)
    if not output.strip():
        return [Result(reason="empty: there is no output")]
    pieces = distinct(split_documents(output))
    results: list[Result] = []
    for piece in pieces:
        if isinstance(piece, str):
            for is_iperf2, part in split_by_tool(piece):
                # Next to JSON, an error line only repeats the error that a document has.
                results += read_iperf2(part) if is_iperf2 else read_text(part, lone_errors=len(pieces) == 1)
        else:
            results.append(read_document(piece))
    return results or [Result(reason=NOT_IPERF3)]


def log_text(data: bytes) -> str:
    """Return the text of a log, without terminal escape sequences."""
    # Dropping NULs also reads UTF-16 that has no byte order mark, since iperf3 prints ASCII.
    return _ESCAPE_SEQUENCE.sub("", text.decode(data).replace("\0", "").replace("\ufeff", ""))
