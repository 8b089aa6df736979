"""Calls to a model: each is checked against its schema and kept, so that it can be replayed offline."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabrepro.assistant.providers import Provider, Question, Reply
from fabrepro.core.errors import BadInput, Failure
from fabrepro.study.load import Use

Schema = dict[str, Any]


class BadReply(Exception):
    """The model answered, and code does not accept the answer."""


class Call(Use):
    system: str
    messages: list[dict[str, str]]
    reply_schema: Schema
    reply: str
    fault: tuple[str, str] | None = None

    @property
    def use(self) -> Use:
        return Use.model_validate(self.model_dump())


@dataclass
class Caller:
    provider: Provider
    folder: Path | None = None
    # In dollars for a million tokens in, and out.
    prices: tuple[float, float] | None = None
    calls: list[Call] = field(default_factory=list)

    def ask(self, question: Question, may_be_cut: bool = False) -> Any:
        """With `may_be_cut`, a reply that is cut off is a bad one, and ends nothing."""
        import jsonschema

        began = time.monotonic()
        reply = self.provider.reply(question)
        self._keep(question, reply, time.monotonic() - began)
        if reply.fault:
            raise (
                BadReply(reply.fault[0])
                if may_be_cut and "cut off" in reply.fault[0]
                else Failure(*reply.fault)
            )
        try:
            answer = json.loads(reply.text)
            # Not every server enforces the schema.
            jsonschema.validate(answer, question.schema)
        except (ValueError, RecursionError):
            raise BadReply("the reply is not JSON") from None
        except jsonschema.ValidationError as error:
            # Not its message, which would repeat the reply.
            raise BadReply(
                f"the reply breaks its schema's '{error.validator}' at {error.json_path}"
            ) from None
        return answer

    def _keep(self, question: Question, reply: Reply, seconds: float) -> None:
        tokens = reply.input_tokens, reply.output_tokens
        is_priced = self.prices and None not in tokens
        cost = sum((n or 0) * price for n, price in zip(tokens, self.prices or (0, 0), strict=True)) / 1e6
        call = Call(
            stage=question.stage,
            model="".join(filter(str.isprintable, reply.model))[:100],
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            seconds=round(seconds, 2),
            cost_usd=cost if is_priced else None,
            system=question.system,
            messages=question.messages,
            reply_schema=dict(question.schema),
            reply=reply.text.encode(errors="replace").decode(),
            fault=reply.fault,
        )
        # A replayed call took what it took when it was made.
        self.calls.append(self.provider.last if isinstance(self.provider, Replay) else call)
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            name = f"{len(list(self.folder.glob('*.json'))) + 1:03}-{question.stage}.json"
            (self.folder / name).write_text(self.calls[-1].model_dump_json(indent=1) + "\n", encoding="utf-8")


class Replay:
    """A provider that gives the replies of an earlier draft, as long as it is asked the same."""

    last: Call

    def __init__(self, folder: Path, most_letters: int) -> None:
        self.folder, self.most_letters, self._left = folder, most_letters, saved_calls(folder)

    def reply(self, question: Question) -> Reply:
        call = next(self._left, None)
        if not call or (call.system, call.messages) != (question.system, question.messages):
            cause = f"this draft was not asked what its stage '{question.stage}' now asks"
            raise BadInput(
                cause, "Give the same --domain, and use the same version of fabrepro.", str(self.folder)
            )
        self.last = call
        return Reply(call.reply, call.model, call.input_tokens, call.output_tokens, call.fault)


def saved_calls(folder: Path) -> Iterator[Call]:
    for file in sorted(folder.glob("*.json")):
        try:
            yield Call.model_validate_json(file.read_bytes())
        except ValueError:
            raise BadInput("this saved call is damaged", "Restore it, or draft anew.", str(file)) from None


def record_of(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def one_of(*words: str) -> Schema:
    return {"type": "string", "enum": list(dict.fromkeys(words))}


def list_of(item: Schema, most: int) -> Schema:
    return {"type": "array", "items": item, "maxItems": most}


def text_of(most: int) -> Schema:
    return {"type": "string", "maxLength": most}
