"""Feed random schemas, sound and not, to the grammar writer, and walk each grammar with random bytes.

    python -m tools.checks.fuzz_schemas [--count 2000] [--seed 0]

All of it runs in this process, without the child that guards the daemon, so a crash shows as this tool's
exit status. Prints how many schemas were enforced, loosened and refused.
"""

import argparse
import json
import random
import signal
from collections import Counter

import llguidance
import numpy as np

from qmlxd.core.errors import RequestError
from qmlxd.core.request import Tool
from qmlxd.reply.formats.registry import FORMATS
from qmlxd.reply.grammar.constraint import Constraint, write
from qmlxd.reply.grammar.json_schema import LIMITS

LINKS = {
    "$ref": lambda below: below,
    "allOf": lambda below: {"allOf": [below, {}]},
    "anyOf": lambda below: {"anyOf": [below, {"type": "null"}]},
    "items": lambda below: {"type": "array", "items": below},
    "properties": lambda below: {"type": "object", "properties": {"a": below}},
}
NAMES = ["a", "b", "$ref", "type", "", 'q"\\', "\x7f\n", "é🙂", "~/"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
PATTERNS = ["^a+$", "(?=a)b", "(a)\\1", "[", "(" * 300 + ")" * 300, "((a{99}){99}){99}", "\\p{L}", ""]
NUMBERS = [0, 1, 3, -1, 0.1, 1e-9, 2**31, 2**64, 1e308]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/anyOf/0", "#/$defs", "#/type", "#no", "other.json"]
JUNK = [None, True, False, 5, "x", [], {}, [[]], [None], {"a": 1}]
CPU_SECONDS_A_SCHEMA = 10
BYTES = llguidance.LLTokenizer("byte")


def chain(length, link):
    """A schema that reaches an integer through `length` definitions."""
    definitions = {f"d{n}": LINKS[link]({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "integer"}}}


def random_schema(rng, depth):
    def one():
        return random_schema(rng, depth - 1)

    def several():
        return [one() for _ in range(rng.randint(1, 3))]

    def table(keys=NAMES):
        return {key: one() for key in rng.sample(keys, rng.randint(1, 3))}

    makers = {
        "$ref": lambda: rng.choice(REFERENCES),
        "enum const": lambda: rng.sample(JUNK + NAMES, 2),
        "required": lambda: rng.sample(NAMES, 2),
        "pattern format": lambda: rng.choice([*PATTERNS, "date"]),
        "minimum maximum multipleOf minLength maxLength minItems maxItems minProperties": lambda: rng.choice(NUMBERS),
        "uniqueItems nullable": lambda: True,
    }
    if depth:
        makers |= {
            "items additionalProperties not if contains propertyNames": one,
            "allOf anyOf oneOf prefixItems": several,
            "properties": table,
            "patternProperties": lambda: table(PATTERNS),
        }
    schema = {"type": rng.choice(TYPES)} if rng.random() < 0.7 else {}
    for keywords in rng.sample(list(makers), rng.randint(0, 3)):
        schema[rng.choice(keywords.split())] = rng.choice(JUNK) if rng.random() < 0.1 else makers[keywords]()
    return schema


def random_constraint(rng):
    if rng.random() < 0.1:
        schema = chain(rng.choice([5, 80, 126, 254, 1000, 5000]), rng.choice(list(LINKS)))
    else:
        schema = {"properties": {"a": random_schema(rng, 3)}} | random_schema(rng, 3)
        schema["$defs"] = {name: random_schema(rng, 2) for name in "ab"}
    spec = rng.choice(FORMATS)
    markers = spec.markers("", [])
    shape = (spec.name, markers.call_start, markers.call_end)
    if rng.random() < 0.3:
        return Constraint(schema, [], False, *shape)
    tools = [Tool(rng.choice(NAMES), "", schema)]
    from_opening = rng.random() < 0.3
    return Constraint(None, tools, not from_opening, *shape, from_opening)


def walk(grammar, rng):
    matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0, limits=LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    for _ in range(100):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_stopped():
            return
        matcher.consume_token(int(rng.choice(np.flatnonzero(bits))))


def outcome(rng):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_SCHEMA)  # a runaway ends the tool before it fills the memory
    try:
        grammar = write(random_constraint(rng))
    except RequestError:
        return "refused"
    for text in grammar.texts + grammar.next_calls:
        walk(text, rng)
    return "loosened" if grammar.unenforced else "enforced"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(json.dumps(Counter(outcome(random.Random(f"{args.seed} {n}")) for n in range(args.count))))
