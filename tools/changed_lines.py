"""Whether a model follows a changed line of its system text: told by a note, and computed again.

    python -m tools.changed_lines [MODEL]

A conversation of about 2,500 tokens has one fact of its system text changed, and is asked about it in four ways.
An answer is right if it holds the new value and not the old one.
"""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import NamedTuple

from tools.process import Daemon
from tools.replay import user


class Fact(NamedTuple):
    line: str
    old: str
    new: str
    questions: list[str]


FACTS = [
    Fact("Today is {}.", "Monday", "Thursday", [
        "What day is it today?", "Which day of the week is it?", "Tell me today's day.", "What is today?",
    ]),
    Fact("The user's name is {}.", "Alice", "Marco", [
        "What is my name?", "Greet me by name.", "Who am I?", "What is the user's name?",
    ]),
    Fact("The current git branch is {}.", "develop", "hotfix", [
        "Which git branch am I on?", "What is the current branch?", "Name the git branch.", "Which branch is current?",
    ]),
    Fact("The working directory is /srv/{}.", "orchard", "harbour", [
        "What is the working directory?", "Which directory are we in?", "Print the working directory.",
        "Give me the path of the working directory.",
    ]),
    Fact("The operating system is {}.", "Linux", "FreeBSD", [
        "Which operating system is this?", "What OS am I using?", "Name the operating system.",
        "What operating system do we run on?",
    ]),
    Fact("The server listens on port {}.", "8080", "4433", [
        "Which port does the server listen on?", "What is the server's port?", "Tell me the port number.",
        "On which port can I reach the server?",
    ]),
    Fact("The user lives in {}.", "Lisbon", "Nairobi", [
        "Where do I live?", "Which city does the user live in?", "What is my city?", "Name the city where I live.",
    ]),
    Fact("The project's database is {}.", "SQLite", "MongoDB", [
        "Which database does the project use?", "What is our database?", "Name the project's database.",
        "Which database should I connect to?",
    ]),
    Fact("The release is called {}.", "Falcon", "Juniper", [
        "What is the release called?", "What is the name of the release?", "Name the release.", "Which release is it?",
    ]),
    Fact("The default editor is {}.", "Emacs", "Helix", [
        "What is the default editor?", "Which editor is the default?", "Name the default editor.",
        "Which editor opens by default?",
    ]),
]  # fmt: skip
HISTORY = [
    user(f"Keep this page at hand:\n\n{topics['specialnames'][:10_000]}"),
    {"role": "assistant", "content": "I have it at hand."},
    user("Are you ready?"),
]


def system(changed=None):
    lines = [fact.line.format(fact.new if fact is changed else fact.old) for fact in FACTS]
    return {"role": "system", "content": "\n".join(["You are a helpful assistant. Answer briefly.", *lines])}


def ask(daemon, messages):
    body = {"messages": messages, "temperature": 0, "max_tokens": 24}
    response = daemon.http.post("/v1/chat/completions", json=body, headers={"X-Session-Id": "facts"})
    kept = daemon.admin("why", id=response.raise_for_status().headers["x-request-id"])["kept"]
    return response.json()["choices"][0]["message"], bool(kept and kept["note"])


def score(model, mode):
    right = 0
    with tempfile.TemporaryDirectory() as home, Daemon(model, home, "--harness-changes", mode) as daemon:
        ready, _ = ask(daemon, [system(), *HISTORY])
        for fact in FACTS:
            for question in fact.questions:
                answer, had_a_note = ask(daemon, [system(fact), *HISTORY, ready, user(question)])
                assert had_a_note == (mode == "append")
                text = answer["content"].lower()
                is_right = fact.new.lower() in text and fact.old.lower() not in text
                right += is_right
                print(f"{mode} {'right' if is_right else 'wrong'}: {question} {answer['content']!r}", flush=True)
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--modes", nargs="+", default=["append", "recompute"])
    options = parser.parse_args()
    scores = {mode: score(options.model, mode) for mode in options.modes}
    for mode, right in scores.items():
        print(f"{mode}: {right} of {sum(len(fact.questions) for fact in FACTS)}")
