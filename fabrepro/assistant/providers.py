"""Models, by the one setting that names them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Protocol

from fabrepro.core.errors import BadInput, Failure

# MERGED: What every provider of a model offers.
CUT_OFF = "Use another model, or a shorter text."


@dataclass(frozen=True)
class Question:
    stage: str
    system: str
    prompt: str
    # Of the reply, which is JSON.
    schema: Mapping[str, Any]
    # Earlier turns, each a prompt and its reply.
    examples: Sequence[tuple[str, str]] = ()
    most_tokens: int = 1000
    temperature: float = 0.0

    @property
    def messages(self) -> list[dict[str, str]]:
        turns = [*(text for example in self.examples for text in example), self.prompt]
        return [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]


@dataclass(frozen=True)
class Reply:
    text: str
    model: str
    input_tokens: int | None = None
    output_tokens: int | None = None
    # Why it is no whole answer, as a cause and a way out.
    fault: tuple[str, str] | None = None


class Provider(Protocol):
    @property
    def most_letters(self) -> int:
        """Of a document, that its context is taken to hold."""

    def reply(self, question: Question) -> Reply: ...


def timed_out(timeout_s: float) -> Failure:
    return Failure(f"the model gave no reply within {timeout_s:g} s", "Try again, or raise --timeout.")


def http_failure(status: int, said: str, key_name: str, retry_after: str | None) -> Failure:
    if status == 429:
        wait = f"Wait {retry_after} s" if retry_after and retry_after.isdigit() else "Wait a little"
        return Failure(
            "the model's rate limit was reached (HTTP 429)", f"{wait}, then give the same command."
        )
    if status in (401, 403):
        # Its words may repeat the key.
        return Failure(f"the model's server refused the key (HTTP {status})", f"Check {key_name}.")
    if status >= 500:
        return Failure(f"the model's server is overloaded or failing (HTTP {status})", "Try again later.")
    hint = "Check the model's name and address. For a text that is too long, lower --most-letters."
    return Failure(f"the model's server refused the request (HTTP {status}): {said[:300]}", hint)


# MERGED: Anthropic's models, through its SDK.
ANTHROPIC_KEY = "ANTHROPIC_API_KEY"
# Room for the model to think before it answers.
_THINKING_TOKENS = 8000
_FOREIGN = "the reply is not one of Anthropic's API", "Check ANTHROPIC_BASE_URL and any proxy."
_STOPS = {
    "max_tokens": ("the model's reply was cut off", CUT_OFF),
    "model_context_window_exceeded": ("the text does not fit the model's context", "Lower --most-letters."),
    "refusal": (
        "the model refused to answer",
        "Harmless biology or security can set that off. Use another model.",
    ),
}


@dataclass(frozen=True)
class Claude:
    name: str
    timeout_s: float

    most_letters = 300_000

    def reply(self, question: Question) -> Reply:
        import anthropic

        if not (key := os.environ.get(ANTHROPIC_KEY)):
            raise BadInput(
                f"the model {self.name} needs a key", f"Set {ANTHROPIC_KEY}, or name an open model's server."
            )
        # The SDK's own retries would obey a retry-after of any length, in silence.
        client = anthropic.Anthropic(api_key=key, timeout=self.timeout_s, max_retries=0)
        messages: Any = question.messages
        schema = anthropic.transform_schema(dict(question.schema))
        try:
            message = client.messages.create(
                model=self.name,
                max_tokens=question.most_tokens + _THINKING_TOKENS,
                system=question.system,
                messages=messages,
                output_config={"format": {"type": "json_schema", "schema": schema}},
            )
        except anthropic.APITimeoutError:
            raise timed_out(self.timeout_s) from None
        except anthropic.APIStatusError as error:
            said, wait = error.message.replace(key, "…"), error.response.headers.get("retry-after")
            raise http_failure(error.status_code, said, ANTHROPIC_KEY, wait) from None
        except anthropic.APIError:
            raise Failure("Anthropic's API cannot be reached", "Check the network.") from None
        except ValueError:
            raise Failure(*_FOREIGN) from None
        if not isinstance(message, anthropic.types.Message) or not message.usage:
            raise Failure(*_FOREIGN)
        stop, usage = str(message.stop_reason), message.usage
        fault = (
            None
            if stop == "end_turn"
            else _STOPS.get(stop, (f"the model stopped early: {stop}", "Try again."))
        )
        read = (
            usage.input_tokens
            + (usage.cache_creation_input_tokens or 0)
            + (usage.cache_read_input_tokens or 0)
        )
        text = "".join(block.text for block in message.content if block.type == "text")
        return Reply(text, message.model, read, usage.output_tokens, fault)


# MERGED: Any model behind an OpenAI-style server: llama.cpp, vLLM, Ollama, or a hosted one.
OPEN_MODEL_KEY = "FABREPRO_MODEL_KEY"


@dataclass(frozen=True)
class OpenModel:
    name: str
    url: str
    timeout_s: float

    # With the prompt, that fits a context of 8,192 tokens.
    most_letters = 12_000

    def reply(self, question: Question) -> Reply:
        import requests

        key = os.environ.get(OPEN_MODEL_KEY, "").strip()
        request = {
            "model": self.name or "default",
            "messages": [{"role": "system", "content": question.system}, *question.messages],
            "max_tokens": question.most_tokens,
            "temperature": question.temperature,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": question.schema},
            },
        }
        try:
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            response = requests.post(
                f"{self.url}/chat/completions", json=request, headers=headers, timeout=self.timeout_s
            )
        except requests.Timeout:
            raise timed_out(self.timeout_s) from None
        except (requests.RequestException, UnicodeError):
            raise Failure(
                f"no model answers at {self.url}", "Start its server, or correct --model."
            ) from None
        if not response.ok:
            said = response.text.replace(key, "…") if key else response.text
            raise http_failure(
                response.status_code, said, OPEN_MODEL_KEY, response.headers.get("retry-after")
            )
        try:
            body = response.json()
            choice, usage = body["choices"][0], body.get("usage") or {}
            message, stop = choice["message"], choice.get("finish_reason")
            fault = ("the model's reply was cut off", CUT_OFF) if stop == "length" else None
            if message.get("refusal") or stop == "content_filter":
                fault = ("the model refused to answer", "Use another model.")
            # llama.cpp names a model by its file, whose folder is nobody's business.
            name = str(body.get("model") or self.name)
            name = PurePath(name).name if name.endswith(".gguf") else name
            tokens = [
                None if usage.get(kind) is None else int(usage[kind])
                for kind in ("prompt_tokens", "completion_tokens")
            ]
            return Reply(str(message.get("content") or ""), name, tokens[0], tokens[1], fault)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(
                f"{self.url} is no OpenAI-style server", "Its address usually ends in /v1."
            ) from None


_FORMS = (
    "Name one with --model or FABREPRO_MODEL: claude-sonnet-5-6, or an open model's server as"
    " http://127.0.0.1:8080/v1 or NAME@https://host/v1."
)


def provider(setting: str | None, timeout_s: float) -> Provider:
    if not (setting := (setting or "").strip()):
        raise BadInput("this command needs a model", _FORMS)
    if setting.startswith("claude-"):
        return Claude(setting, timeout_s)
    if not (found := re.fullmatch(r"(?:(?!https?://)(\S+?)@)?(https?://\S+)", setting)):
        raise BadInput("that names no model", _FORMS)
    if re.search("[@?]", found[2]):
        raise BadInput(
            "the model's address must hold no password or key", f"Put the key in {OPEN_MODEL_KEY}."
        )
    return OpenModel(found[1] or "", found[2].rstrip("/").removesuffix("/chat/completions"), timeout_s)
