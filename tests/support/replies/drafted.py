"""Request fields and predictions for the tests that draft on the scripted model."""

FOLLOW_UP = [21, 22, 23]
TITLE = {"type": "object", "properties": {"a rather long name": {"enum": ["Zebra crossing"]}}}
TITLE |= {"required": ["a rather long name"], "additionalProperties": False}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "title", "schema": TITLE}}


def damaged_numbers(every, length=300):
    return " ".join("oops" if n % every == every - 1 else f"n{n:03}" for n in range(length))
