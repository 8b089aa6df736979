import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabrepro.study.units import parse_value
from fabrepro.study.where import Scopes, parse_condition

seeded = settings(derandomize=True, deadline=None, database=None)


def names(**texts):
    return {name: parse_value(text) for name, text in texts.items()}


CELL = names(
    rate="100Mbit", rtt="25ms", buffer="2bdp", bdp="312500B", loss="0.3%", cc="bbr1", experiment="grid-v2"
)


@pytest.mark.parametrize(
    "text",
    [
        "rtt == 25ms",
        "rtt == 0.025 s",
        "rate == 0.1 Gbit/s",
        "rate >= 100 Mbits/sec",
        "10ms < rtt <= 25ms",
        "rtt ≥ 25ms and cc ≠ cubic",
        "RTT > 1MS AND CC == BBR1",
        "$rtt > 0",
        "cc in [cubic, bbr1]",
        "cc in (cubic, 'BBR1')",
        "cc not in [cubic, reno]",
        "25ms in [rtt]",
        'experiment == "grid-v2"',
        "experiment == “grid-v2”",
        "buffer == 625KB",
        "buffer == 2bdp",
        "buffer == 2 * bdp",
        "buffer / bdp == 2",
        "bdp == 50% * buffer",
        "loss == 0.1% + 0.2%",
        "rtt - 5ms * 2 == 15ms",
        "-rtt < 0",
        "cc == bbr1 or cc == cubic and rtt > 1s",
        "not cc == cubic",
    ],
)
def test_true_and_its_negation_false(text):
    assert parse_condition(text).holds(CELL)
    assert not parse_condition(f"not ({text})").holds(CELL)


@pytest.mark.parametrize(
    "text",
    [
        "rtt < 25ms",
        "loss > 0.1% + 0.2%",
        "buffer == 625KiB",
        "rtt in [10ms, 50ms]",
        "10ms < rtt < 20ms",
        "(cc == bbr1 or cc == cubic) and rtt > 1s",
    ],
)
def test_false(text):
    assert not parse_condition(text).holds(CELL)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd() == cc",
        "cc.__class__ == cc",
        "cc[0] == cc",
        "9 ** 9 ** 9 > 1",
        "[x for x in cc] == cc",
        "(lambda: 1) == cc",
        "(x := 1) == 1",
        "f'{cc}' == cc",
        "cc is cubic",
        "rtt > 1ms; rtt < 1s",
        "rtt > 1ms && rtt < 1s",
        "rtt > 1ms # and rtt < 2ms",
        "rtt > \x000",
        "",
        pytest.param("(" * 300 + "rtt > 0" + ")" * 300, id="parentheses"),
        pytest.param("not " * 200 + "rtt > 0", id="nots"),
        pytest.param("-" * 900 + "rtt > 0", id="signs"),
    ],
)
def test_python_is_not_a_condition(text):
    with pytest.raises(ValueError, match="is not a condition"):
        parse_condition(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rtt = 25ms", "Compare with '=='"),
        ("rtt > 25", "25 without a unit. Give a time"),
        ("loss < 0.5", "without a unit. Give a percentage"),
        ("loss < 2 * 0.5", "without a unit"),
        ("cc == bbr1 or rtt > 25", "without a unit"),
        ("rtt > 1Mbit", "mixes a time with a rate"),
        ("rate * rtt > 1KB", "write bdp"),
        ("cc > cubic", "compares a word"),
        ("cc == cubic or bbr1", "compares nothing"),
        ("rtt / 0 > 1ms", "divides by zero"),
        ("rtt * 1e99 * 1e99 * 1e99 * 1e99 * 0 > 1ms", "too large"),
        ("rt > 1ms", "Did you mean 'rtt'"),
        ("cc != cubik", "Did you mean 'cubic'"),
        ("experiment == grid-v2", "Quote a word"),
        ("rtt > 1ms and _0 > 0", "unknown name '_0'"),
        ("rtt > 1ms and L0 > 0", "unknown name 'l0'"),
        ("cubic == cubic", "without a name"),
        pytest.param("rtt > 0 and " * 100, "over 1000 characters", id="long"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(ValueError, match=message):
        condition = parse_condition(text)
        condition.check_names(CELL, {"cubic", "bbr1", "grid-v2"})
        condition.holds(CELL)


@pytest.mark.parametrize("text", ["window > 0", "window == 0", "window != 0", "window not in [1MB]"])
def test_a_name_of_another_experiment_is_false(text):
    assert not parse_condition(text).holds(CELL, {*CELL, "window"})


GRID = [
    names(cc=cc, buffer=buffer, rtt=f"{rtt}ms", bdp=f"{rtt * 10}KB", **more)
    for cc, buffer, rtt, more in itertools.product(
        ["cubic", "bbr1"], ["100KB", "1bdp"], [5, 10, 50], [{}, {"loss": "0%"}, {"loss": "1%"}]
    )
]
KNOWN = {"cc", "buffer", "rtt", "bdp", "loss"}
comparisons = st.sampled_from(
    [
        *("cc == cubic", "cc not in [cubic]", "rtt > 5ms", "rtt > 10ms", "buffer > 100KB", "buffer == 1bdp"),
        *("buffer < bdp", "100KB < 1bdp", "loss != 0", "loss < 1%"),
    ]
)
conditions = st.recursive(
    comparisons,
    lambda inner: st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or", "and not"]), inner),
    max_leaves=6,
)


@seeded
@given(st.lists(conditions, min_size=1, max_size=3))
def test_many_cells_at_once_agree_with_each_alone(texts):
    table = Scopes(GRID, KNOWN)
    for condition in map(parse_condition, texts):
        assert list(table.where(condition)) == [condition.holds(cell, KNOWN) for cell in GRID]


WORDS = "rtt cc cubic 1 2ms 1bdp < == in not and + / ( ) [ ] , '"


@seeded
@given(st.lists(st.sampled_from(WORDS.split()), max_size=8))
def test_any_text_gives_a_truth_or_a_message_that_quotes_it(tokens):
    try:
        assert parse_condition(" ".join(tokens)).holds(CELL) in (True, False)
    except ValueError as error:
        assert str(error).startswith("'")
