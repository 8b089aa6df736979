"""Call a language model, through Anthropic's SDK or an OpenAI-style server."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Protocol

from fabrepro.core.errors import BadInput, Failure

_CUT_OFF = "the model's reply was cut off", "Use another model, or a shorter text."
_ANTHROPIC_KEY = "ANTHROPIC_API_KEY"
_OPEN_MODEL_KEY = "FABREPRO_MODEL_KEY"
_FORMS = (
    "Name one with --model or FABREPRO_MODEL: claude-sonnet-5-6, or an open model's server as"
    " http://127.0.0.1:8080/v1 or NAME@https://host/v1."
)
# This leaves Claude room to think before it answers.
_THINKING_TOKENS = 8000
_FOREIGN = "the reply is not one of Anthropic's API responses", "Check ANTHROPIC_BASE_URL and any proxy."
_REFUSED = "the model refused to answer"
# For each of Claude's stop reasons, this has the cause and the hint, or None if the reply is complete.
_STOPS = {
    "end_turn": None,
    "max_tokens": _CUT_OFF,
    "model_context_window_exceeded": ("the text does not fit the model's context", "Lower --most-letters."),
    "refusal": (_REFUSED, "Harmless text on biology or security can cause that. Use another model."),
}


@dataclass(frozen=True)
class Question:
    """One request to a model. `stage` names the step that asks it, in the saved calls."""

    stage: str
    system: str
    prompt: str
    # The reply must be JSON that fits this schema.
    schema: Mapping[str, Any]
    # These are sent as earlier turns. Each is a prompt and its reply.
    examples: Sequence[tuple[str, str]] = ()
    max_tokens: int = 1000
    temperature: float = 0.0

    @property
    def messages(self) -> list[dict[str, str]]:
        """Return the examples and the prompt as alternating turns of a chat."""
        turns = [*(text for example in self.examples for text in example), self.prompt]
        return [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]


@dataclass(frozen=True)
class Reply:
    text: str
    model: str
    input_tokens: int | None = None
    output_tokens: int | None = None
    # If the reply is incomplete, this has the cause and a hint.
    fault: tuple[str, str] | None = None


class Provider(Protocol):
    """A model, or a stand-in for one."""

    @property
    def most_letters(self) -> int:
        """Return how many characters of a document are assumed to fit in the model's context."""

    def reply(self, question: Question) -> Reply:
        """Ask the model once. Raise a Failure if its server gives no reply."""


def provider(setting: str | None, timeout_s: float) -> Provider:
    """Return the model that --model or FABREPRO_MODEL names."""
    setting = (setting or "").strip()
    if not setting:
        raise BadInput("this command needs a model", _FORMS)
    if setting.startswith("claude-"):
        return _Claude(setting, timeout_s)
    match = re.fullmatch(r"(?:(?!https?://)(\S+?)@)?(https?://\S+)", setting)
    if not match:
        raise BadInput("that is neither a Claude model nor a server's address", _FORMS)
    name, url = match.groups()
    if re.search("[@?]", url):
        hint = f"Put the key in {_OPEN_MODEL_KEY}."
        raise BadInput("the model's address must hold no password or key", hint)
    return _OpenModel(name or "", url.rstrip("/").removesuffix("/chat/completions"), timeout_s)


@dataclass(frozen=True)
class _Claude:
    name: str
    timeout_s: float

    most_letters = 300_000

    def reply(self, question: Question) -> Reply:
        """Ask one of Anthropic's models, with the key from the environment."""
        import anthropic

        key = os.environ.get(_ANTHROPIC_KEY)
        if not key:
            hint = f"Set {_ANTHROPIC_KEY}, or name an open model's server."
            raise BadInput(f"the model {self.name} needs a key", hint)
        # The SDK's own retries would wait as long as the server asks, without telling the user.
        client = anthropic.Anthropic(api_key=key, timeout=self.timeout_s, max_retries=0)
        messages: Any = question.messages
        schema = anthropic.transform_schema(dict(question.schema))
        try:
            message = client.messages.create(
                model=self.name,
                max_tokens=question.max_tokens + _THINKING_TOKENS,
                system=question.system,
                messages=messages,
                output_config={"format": {"type": "json_schema", "schema": schema}},
            )
        except anthropic.APITimeoutError:
            raise _timed_out(self.timeout_s) from None
        except anthropic.APIStatusError as error:
            wait = error.response.headers.get("retry-after")
            body = error.message.replace(key, "…")
            raise _http_failure(error.status_code, body, _ANTHROPIC_KEY, wait) from None
        except anthropic.APIError:
            raise Failure("Anthropic's API cannot be reached", "Check the network.") from None
        except ValueError:
            raise Failure(*_FOREIGN) from None
        if not isinstance(message, anthropic.types.Message) or not message.usage:
            raise Failure(*_FOREIGN)
        stop, usage = str(message.stop_reason), message.usage
        fault = _STOPS.get(stop, (f"the model stopped early: {stop}", "Try again."))
        cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
        text = "".join(block.text for block in message.content if block.type == "text")
        return Reply(text, message.model, usage.input_tokens + cached, usage.output_tokens, fault)


@dataclass(frozen=True)
class _OpenModel:
    """A model behind an OpenAI-style server, such as llama.cpp, vLLM, Ollama or a hosted one."""

    name: str
    url: str
    timeout_s: float

    # Together with the prompt, this fits a context of 8,192 tokens.
    most_letters = 12_000

    def reply(self, question: Question) -> Reply:
        """Ask the server for a chat completion that follows the question's schema."""
        import requests

        key = os.environ.get(_OPEN_MODEL_KEY, "").strip()
        request = {
            "model": self.name or "default",
            "messages": [{"role": "system", "content": question.system}, *question.messages],
            "max_tokens": question.max_tokens,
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
            raise _timed_out(self.timeout_s) from None
        except (requests.RequestException, UnicodeError):
            hint = "Start its server, or correct --model."
            raise Failure(f"no model answers at {self.url}", hint) from None
        if not response.ok:
            body = response.text.replace(key, "…") if key else response.text
            wait = response.headers.get("retry-after")
            raise _http_failure(response.status_code, body, _OPEN_MODEL_KEY, wait)
        try:
            return self._read(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            hint = "Check the address, which usually ends in /v1."
            raise Failure(f"there is no OpenAI-style server at {self.url}", hint) from None

    def _read(self, body: Any) -> Reply:
        choice, usage = body["choices"][0], body.get("usage") or {}
        message, stop = choice["message"], choice.get("finish_reason")
        fault = _CUT_OFF if stop == "length" else None
        if message.get("refusal") or stop == "content_filter":
            fault = _REFUSED, "Use another model."
        # llama.cpp names a model by the path of its file. The folder is private, so it is not stored.
        name = str(body.get("model") or self.name)
        name = PurePath(name).name if name.endswith(".gguf") else name
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        input_tokens, output_tokens = (None if tokens is None else int(tokens) for tokens in counts)
        return Reply(str(message.get("content") or ""), name, input_tokens, output_tokens, fault)


def _timed_out(timeout_s: float) -> Failure:
    return Failure(f"the model gave no reply within {timeout_s:g} s", "Try again, or raise --timeout.")


def _http_failure(status: int, body: str, key_name: str, retry_after: str | None) -> Failure:
    if status == 429:
        wait = f"Wait {retry_after} s" if retry_after and retry_after.isdigit() else "Wait a little"
        return Failure("the model's rate limit was reached (HTTP 429)", f"{wait}, then run the same command.")
    if status in (401, 403):
        # The server's message is left out, because it may repeat the key.
        return Failure(f"the model's server refused the key (HTTP {status})", f"Check {key_name}.")
    if status >= 500:
        return Failure(f"the model's server is overloaded or failing (HTTP {status})", "Try again later.")
    hint = "Check the model's name and address. For a text that is too long, lower --most-letters."
    return Failure(f"the model's server refused the request (HTTP {status}): {body[:300]}", hint)
