"""A request for something's effect needs runs without it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from fabrepro.assistant.domain import Parameter
from fabrepro.assistant.drafting.settings import Taken
from fabrepro.study.model import Asked
from fabrepro.study.units import parse_value

_ASKING = r"\b(?:do|does|will|would|can|whether|if|that)\b"
_CLAUSE = rf"((?:(?![,;:?!]|\. |{_ASKING}).)+?)"
_VERB = r"\b(?:help|hurt|harm|matter|affect|reduce|cut|improve|increase|decrease|raise|worsen|degrade|fix)"
# In "does the goodput of 4 flows increase with the buffer" the flows are no cause.
_ACTS = r"\b(?!(?<=ease) (?:with|as|when)\b)"
# The group is what has the effect.
_CAUSES = (
    rf"{_ASKING}{_CLAUSE}{_VERB}{_ACTS}",
    rf"{_CLAUSE}{_VERB}e?s{_ACTS}(?! with| as| when)",
    rf"\b(?:effects?|impact|benefits?|cost|gain) (?:of|from) {_CLAUSE}(?:\b(?:on|with|for)\b|[,;?!]|$)",
    r"\bwith (?:and|or) without ((?:an? )?\S+)",
    rf"\bwith {_CLAUSE}\b(?:than|and|or|vs\.?|versus) without\b(?= ?(?:it\b|them\b|[,.;?!]|$))",
)


def with_baselines(
    request: str, settings: Sequence[Asked], taken: Taken, parameters: Mapping[str, Parameter]
) -> Iterator[Asked]:
    """Yield the settings, with a baseline value added to each one whose effect the request asks for."""
    spans = [found.span(1) for form in _CAUSES for found in re.finditer(form, request, re.IGNORECASE)]
    causes = {
        name
        for mention, reading in taken
        for name in reading
        if any(start < mention.end and mention.start < end for start, end in spans)
    }
    # Of a pair, each is the other's comparison.
    causes -= {each.like for each in parameters.values()}
    for each in settings:
        parameter, given = parameters[each.name], list(map(parse_value, each.values))
        # Several quantities show a trend by themselves, but "does PIE or CAKE help" needs a FIFO.
        is_alone = each.name in causes and (len(given) == 1 or bool(parameter.words))
        more = [value for value in parameter.baseline if parse_value(value) not in given]
        if is_alone and more:
            why = [each.assumed, f"{', '.join(more)} is added, to show the effect"]
            yield each.model_copy(
                update={"values": (*more, *each.values), "assumed": "; ".join(filter(None, why))}
            )
        else:
            yield each
