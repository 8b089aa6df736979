"""Read study.yaml and check it."""

from typing import Literal, get_args

# The verdicts are here, and not with the models, so that `fabrepro --help` need not import pydantic.
Verdict = Literal["supported", "partially supported", "not supported", "undecided"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
