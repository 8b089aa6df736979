"""Stage 1: the phrases whose reading would most change the experiment."""

from __future__ import annotations

import json

from pydantic import BaseModel

from fabrepro.assistant.calls import BadReply, Caller, list_of, record_of, text_of
from fabrepro.assistant.drafting.prompts import DATA, shown
from fabrepro.assistant.drafting.text import Text, tidy
from fabrepro.assistant.providers import Question

_SYSTEM = (
    "You review the description of an experiment. Find up to three"
    " ambiguous phrases whose reading would change its"
    f" result. Copy each phrase exactly, and give two short readings"
    f" and a short rewrite that settles it. {DATA}"
)
_EXAMPLE = (
    shown("Is the new disk much faster with 4 writers on a big file?"),
    json.dumps(
        {
            "ambiguous": [
                {
                    "phrase": "much faster",
                    "readings": ["more bytes a second", "lower latency"],
                    "rewrite": "twice the throughput",
                },
                {
                    "phrase": "big file",
                    "readings": ["fits in memory", "larger than memory"],
                    "rewrite": "a 100 GB file",
                },
            ]
        }
    ),
)


class Ambiguity(BaseModel):
    phrase: str
    readings: list[str]
    rewrite: str


def ambiguities(text: Text, caller: Caller) -> list[Ambiguity]:
    """Ask for ambiguous phrases, which only the reviewer sees. One that is not in the text is dropped."""
    each = record_of(phrase=text_of(200), readings=list_of(text_of(200), 3), rewrite=text_of(300))
    question = Question(
        "ambiguity", _SYSTEM, shown(text.shown), record_of(ambiguous=list_of(each, 3)), [_EXAMPLE]
    )
    try:
        found = caller.ask(question, may_be_cut=True)["ambiguous"]
    except BadReply:
        return []
    quoted = {phrase: item for item in found if (phrase := text.quoted(item["phrase"]))}
    return [
        Ambiguity(phrase=phrase, readings=list(map(tidy, item["readings"])), rewrite=tidy(item["rewrite"]))
        for phrase, item in quoted.items()
    ]
