"""Serve a model through a tool loop, a restart and `qmlxctl bench --quick`, and print a report in Markdown.

    python -m tools.smoke [MODEL] [--gpu] [--max-context N] [--log FILE]

MODEL is a folder or a hub name; without one it serves the scripted model. The daemon has a home of its own.

It exits 1 if a request fails, if a turn computes more than the client added, or if the benchmark's restore check fails.
What the model says never decides that: a small one may answer anything, so a grammar holds its calls. The report only
notes whether it made the first call unprompted.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import httpx

from tools import scripted_model
from tools.process import Daemon

PATH = {"type": "string", "enum": ["notes.txt"]}
PARAMETERS = {"type": "object", "properties": {"path": PATH}, "required": ["path"], "additionalProperties": False}
READ = {"name": "read", "description": "Read a file.", "parameters": PARAMETERS, "strict": True}
FIELDS = {
    "tools": [{"type": "function", "function": READ}],
    "parallel_tool_calls": False,
    "chat_template_kwargs": {"enable_thinking": False},
    "temperature": 0,
    "max_tokens": 300,
}
# A warm turn may compute the last prompt's end again: the generation prompt, and the note that asks for a call.
# Each turn adds several times as much, so an older checkpoint does not pass for the last one.
MAX_RECOMPUTED_TOKENS = 100


class SmokeError(Exception):
    pass


def lines(subject, count):
    return "".join(
        f"{subject} {number}: the parcel for bay {number * 7 % 40} left on time.\n" for number in range(count)
    )


class ToolLoop:
    """One conversation. Its cues steer the scripted model, and mean nothing to another."""

    def __init__(self, daemon):
        self._daemon = daemon
        self._last_prompt_tokens = 0
        self._messages = [
            {"role": "system", "content": f"You keep a depot's records.\n\n{lines('Record', 150)}"},  # over one chunk
            {"role": "user", "content": "Read notes.txt with the tool, and say what it is about. CUE_READ"},
        ]

    def first_call(self):
        try:
            body = self._ask("auto")
        except SmokeError as error:
            if "invalid_tool_call" not in str(error):
                raise
        else:
            if body["choices"][0]["finish_reason"] == "tool_calls":
                self._add_call("First call, unprompted", body, "CUE_READ")
                return
        self.call("First call, only when required", "CUE_READ")

    def call(self, title, next_cue):
        self._add_call(title, self._ask("required"), next_cue)

    def answer(self):
        """Ask for the answer, and return its text."""
        body = self._ask("none")
        self._check_warm("Answer", body["usage"])
        return body["choices"][0]["message"]["content"] or ""

    def _ask(self, tool_choice):
        request = FIELDS | {"messages": self._messages, "tool_choice": tool_choice}
        response = self._daemon.http.post("/v1/chat/completions", json=request)
        if response.status_code != 200:
            raise SmokeError(f"a request failed with status {response.status_code}: {response.text}")
        return response.json()

    def _add_call(self, title, body, next_cue):
        self._check_warm(title, body["usage"])
        message = body["choices"][0]["message"]
        calls = message.get("tool_calls") or []
        if [json.loads(call["function"]["arguments"]) for call in calls] != [{"path": "notes.txt"}]:
            raise SmokeError(f"the reply is not the one call that its grammar allows: {message}")
        result = lines(f"Note {len(self._messages)}, line", 30) + next_cue
        self._messages += [message, {"role": "tool", "tool_call_id": calls[0]["id"], "content": result}]

    def _check_warm(self, title, usage):
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        print(f"| {title} | {usage['prompt_tokens']:,} | {cached:,} |", flush=True)
        if cached < self._last_prompt_tokens - MAX_RECOMPUTED_TOKENS:
            raise SmokeError(
                f"the turn was cold: {cached:,} of the last {self._last_prompt_tokens:,} tokens were cached"
            )
        self._last_prompt_tokens = usage["prompt_tokens"]


def converse(daemon):
    """Run the tool loop on a started daemon, and restart that halfway, as launchd would."""
    print("| Turn | Prompt tokens | Cached |\n|---|---:|---:|", flush=True)
    loop = ToolLoop(daemon)
    loop.first_call()
    loop.call("Second call", "CUE_READ")
    if status := daemon.stop():
        raise SmokeError(f"the daemon exited with status {status} on SIGTERM")
    daemon.start()
    loop.call("Third call, after a restart", "CUE_DONE")
    print(f"\nThe answer begins:\n\n    {loop.answer()[:200]!r}\n", flush=True)


def run(daemon, needs_gpu):
    with daemon:
        device = daemon.admin("status")["memory"]["device"]
        print(f"## A tool loop on {Path(daemon.model).name} ({device})\n", flush=True)
        if needs_gpu and device != "gpu":
            raise SmokeError("the model is not on the GPU")
        converse(daemon)
        bench = daemon.ctl("bench", "--quick")
        print(bench.stdout, flush=True)
        if bench.returncode:
            raise SmokeError(f"the benchmark failed: {bench.stderr}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", metavar="MODEL")
    parser.add_argument("--gpu", action="store_true", help="fail unless the model runs on Metal")
    parser.add_argument("--max-context", default=16_384, metavar="N", help="bounds the benchmark's time and memory")
    parser.add_argument("--log", type=Path, metavar="FILE", help="keep the daemon's log here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or Path(scratch, "scripted")
        if not options.model:
            scripted_model.build(model, scripted_model.TEMPLATE, scripted_model.SCRIPTS, odd_cuts=False)
        elif Path(model).exists():
            model = Path(model).absolute()  # the daemon starts in its home
        daemon = Daemon(model, Path(scratch, "home"), "--max-context", options.max_context)
        try:
            run(daemon, options.gpu)
        except (SmokeError, httpx.TransportError, TimeoutError) as error:
            print(daemon.stderr.read_text()[-8000:], file=sys.stderr)  # a crash in Metal is not in the log
            print(f"\n**Failed:** {error}")
            sys.exit(1)
        finally:
            log = daemon.home / "logs/qmlxd.log"
            if options.log and log.exists():
                shutil.copy(log, options.log)


if __name__ == "__main__":
    main()
