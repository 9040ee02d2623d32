"""A constant that several libraries have has one name and one value in them all."""

import collections
import math
import re

from support import ROOT

SOURCES = {
    "python": "python/src/tensorlease/**/_*.py",
    "cpp": "cpp/[is]*/**/*.[ch]*",
    "go": "go/*.go",
    "rust": "rust/src/*.rs",
    "java": "java/src/main/java/tensorlease/*.java",
    "typescript": "typescript/src/*.ts",
}
IN_ALL = [
    "ALIGNMENT",
    "CROWDED_SETTLE",
    "GRACE",
    "INLINE_BYTES",
    "MOST_IDLE_BYTES",
    "MOST_IDLE_TIME",
    "MOST_INLINE_BYTES",
    "MOST_OPEN_REQUESTS",
    "MOST_OPEN_SETTLES",
    "MOST_PLANS",
    "MOST_SLACK",
    "PLACE_BYTES",
    "PLAN_LIFE",
    "PROMPT_ANSWER",
    "RECONNECT_WAIT",
    "REFUSAL_PAUSE",
    "RETRY_PAUSE",
    "SMALLEST_CLASS",
]
IN_SEVERAL = [
    "CHUNK_BYTES",
    "CLOSE_WAIT",
    "GPU_ALIGNMENT",
    "LEAST_LENT_BYTES",
    "MOST_CALL_SOCKETS",
    "MOST_LENT",
    "OPEN_WAIT",
    "SHARED_THREADS",
    "SHORTAGE",
    "TIME_TO_ANSWER",
    "WINDOW",
]
# In C++ these are the defaults of public fields, whose names stay.
FIELDS = {"pool_bytes": "MOST_IDLE_BYTES", "pool_idle": "MOST_IDLE_TIME"}

DEFINITION = re.compile(r"(\w+)(?:: \w+)? += (?=[\dD]|std::|time\.)([^;,\n]*?)(?:;| //|$)", re.M)
NUMBER = re.compile(r"(?<![\w.])\d[\d_.]*")
UNITS = {"micros": 1e-6, "milli": 1e-3}


def name_of(identifier):
    """`kRetryPause`, `retryPause` and `_RETRY_PAUSE_SECONDS` are all RETRY_PAUSE."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", FIELDS.get(identifier, identifier)).upper()
    return re.sub(r"^(_|K_)|_(SECONDS|MILLISECONDS|MICROS)$", "", words)


def value_of(identifier, expression):
    """Durations are in seconds."""
    numbers = [float(each) for each in NUMBER.findall(expression)]
    value = numbers[0] * 2 ** numbers[1] if "<<" in expression else math.prod(numbers)
    scales = [scale for unit, scale in UNITS.items() if unit in (identifier + expression).lower()]
    return round(value * math.prod(scales), 9)


def constants():
    """By name, the languages that have each value."""
    found = collections.defaultdict(lambda: collections.defaultdict(set))
    for language, pattern in SOURCES.items():
        for source in (ROOT / "client-stubs").glob(pattern):
            if source.is_file() and "accel" not in source.parts:
                for identifier, expression in DEFINITION.findall(source.read_text()):
                    if (name := name_of(identifier)) in IN_ALL + IN_SEVERAL:
                        found[name][value_of(identifier, expression)].add(language)
    return found


def test_each_constant_has_one_value():
    assert {name: dict(values) for name, values in constants().items() if len(values) > 1} == {}


def test_each_constant_has_its_name_in_every_library():
    found = constants()
    having = {name: set().union(*found[name].values()) for name in IN_ALL + IN_SEVERAL}
    assert {name: having[name] for name in IN_ALL} == {name: set(SOURCES) for name in IN_ALL}
    assert [name for name in IN_SEVERAL if len(having[name]) < 2] == []
