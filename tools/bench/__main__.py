"""Measure what `qmlxctl bench` cannot, taking turns with a baseline within one run.

    python -m tools.bench [GROUP ...] [--model MODEL] [--peer URL]

Prints a Markdown table of medians, with the lowest and highest run. It needs about 15 GB of memory and
of disk. With --model, two copies of the model are in memory at once.
"""

import argparse
import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx

from qmlxd.engine import device
from qmlxd.models.locate import locate
from qmlxd.telemetry import log
from tools import scripted_model
from tools.bench import cluster, embeddings, neighbours, rows, serving, store, switches, turns, waits
from tools.bench.decoding import drafts, streams, window
from tools.bench.inputs import documents, images, oversize

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS = {
    group.__name__: group
    for group in (
        *(switches.switches, switches.sharing, switches.precisions, store.restores, store.stall, store.growth),
        *(turns.long_replies, turns.short_turn, turns.writes, serving.tokenising, serving.decode),
        *(serving.start_up, drafts.choosing, window.window, images.screenshots, oversize.oversize),
        *(documents.ten_pdfs, documents.hostile_pdfs, cluster.cluster, waits.first_start, waits.read_ahead),
        *(neighbours.neighbours, streams.four_streams, streams.four_contexts, embeddings.embeddings),
    )
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of: {' '.join(GROUPS)}")
parser.add_argument("--model", help="a folder or hub name (default: the scripted model, or SmolLM2)")
parser.add_argument("--peer", action="append", default=[], metavar="URL", help="a server of --model, for four_*")
parser.add_argument("--runs", type=int, default=5)
parser.add_argument("--scratch", type=Path, help="a folder on the disk to measure (default: the temporary folder)")
options = parser.parse_args()
if unknown := set(options.groups) - set(GROUPS):
    parser.error(f"no group is named {min(unknown)}")

log.configure(None, to_stderr=False)
device.check_in_place()
with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
    options.scratch, groups = Path(scratch), options.groups or list(GROUPS)
    if {"window", "first_start", "four_streams"} & set(groups):
        options.real_model = locate(options.model or REAL_MODEL).absolute()
    options.is_scripted = not options.model
    if options.model:
        options.model = locate(options.model).absolute()
    else:
        options.model = options.scratch / "scripted"
        scripted_model.build(options.model, scripted_model.TEMPLATE, scripted_model.SCRIPTS, odd_cuts=False)
    machine = f"{mx.device_info()['device_name']}, {os.cpu_count()} cores, {platform.system()}"
    print(f"{machine}; MLX {version('mlx')}, mlx-lm {version('mlx-lm')}\n\n{rows.HEADER}", flush=True)
    for name in groups:
        try:
            for row in GROUPS[name](options):
                print(row.markdown(), flush=True)
        except (RuntimeError, ZeroDivisionError) as error:  # the model's context is too short, or it said nothing
            print(f"{name} was skipped: {error}", file=sys.stderr)
        device.release()
