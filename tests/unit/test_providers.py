"""The real anthropic SDK and the OpenAI-style client, against a server on loopback."""

import socket

import pytest

from fabrepro.assistant.calls import BadReply, Caller, one_of, record_of, text_of
from fabrepro.assistant.providers import Question, provider
from fabrepro.core.errors import BadInput, Failure

QUESTION = Question(
    "test", "Be brief.", "Which?", record_of(pick=one_of("a", "b"), why=text_of(5)), [("This?", "{}")]
)
GOOD = '{"pick": "a", "why": "since"}'
BOTH = pytest.mark.parametrize("kind", ["claude", "open"])


def caller(kind, model, folder=None, timeout_s=30):
    name = "claude-sonnet-5-6" if kind == "claude" else f"small@{model.url}/v1/"
    return Caller(provider(name, timeout_s), folder, (3, 15))


@BOTH
def test_a_good_reply_is_kept_with_its_cost_and_without_the_key(kind, model, tmp_path):
    model.script["text"] = GOOD
    asked = caller(kind, model, tmp_path)
    assert asked.ask(QUESTION) == {"pick": "a", "why": "since"}
    ((path, headers, request),), (call,) = model.requests, asked.calls
    assert path == {"claude": "/v1/messages", "open": "/v1/chat/completions"}[kind]
    assert "a-secret-key" in str(headers)
    assert [message["role"] for message in request["messages"]][-3:] == ["user", "assistant", "user"]
    assert (call.input_tokens, call.output_tokens, call.cost_usd) == (100, 20, pytest.approx(0.0006))
    saved = (tmp_path / "001-test.json").read_text()
    assert "Which?" in saved and "scripted" in saved and "secret" not in saved and "/home" not in saved


@BOTH
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"status": 429}, r"rate limit.*\n.*Wait 3600 s"),
        ({"status": 401, "body": '{"error": "a-secret-key is wrong"}'}, "refused the key"),
        ({"status": 400, "body": '{"error": "too long for a-secret-key"}'}, "HTTP 400.*too long"),
        ({"status": 529}, "overloaded"),
        ({"sleep": 1}, "no reply within 0.2 s"),
        ({"body": "<html>"}, "not one of Anthropic's|no OpenAI-style"),
        ({"body": "{}"}, "not one of Anthropic's|no OpenAI-style"),
    ],
)
def test_a_failure_of_the_server_is_told_at_once(kind, script, message, model):
    model.script |= script
    with pytest.raises(Failure, match=message) as error:
        caller(kind, model, timeout_s=0.2 if "sleep" in script else 30).ask(QUESTION)
    assert "secret" not in str(error.value) and len(model.requests) <= 1


@pytest.mark.parametrize(
    ("kind", "stop", "message"),
    [
        ("claude", "max_tokens", "cut off"),
        ("claude", "refusal", "refused to answer"),
        ("claude", "model_context_window_exceeded", "does not fit"),
        ("claude", "schema_enforcement_failed", "stopped early"),
        ("open", "length", "cut off"),
        ("open", "content_filter", "refused to answer"),
    ],
)
def test_a_reply_that_stops_early_is_not_used_and_is_still_counted(kind, stop, message, model):
    model.script |= {"stop": stop, "text": GOOD}
    asked = caller(kind, model)
    with pytest.raises(Failure, match=message):
        asked.ask(QUESTION)
    assert asked.calls[0].output_tokens == 20


@BOTH
@pytest.mark.parametrize(
    "text", ["Sure!", '{"pick": "c", "why": ""}', '{"pick": "a", "why": "too long"}', "[]"]
)
def test_code_holds_a_reply_to_its_schema(kind, text, model):
    model.script["text"] = text
    with pytest.raises(BadReply):
        caller(kind, model).ask(QUESTION)


@BOTH
def test_a_server_that_is_not_there(kind, model, monkeypatch):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        model.url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
        with pytest.raises(Failure, match=r"cannot be reached|no model answers"):
            caller(kind, model).ask(QUESTION)


@pytest.mark.parametrize(
    "setting", [None, "gpt", "http://me:secret@127.0.0.1/v1", "a@http://127.0.0.1/v1?key=secret", "claude-x"]
)
def test_a_bad_setting_or_no_key(setting, model, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(BadInput) as error:
        provider(setting, 1).reply(QUESTION)
    assert "secret" not in str(error.value) and not model.requests
