name: Benchmark
description: Share how fast a model runs on your Mac.
title: "Benchmark: MODEL on CHIP"
body:
  - type: textarea
    id: table
    attributes:
      label: The output of `qmlxctl bench`
      description: >-
        Run it on mains power, with your agents idle. It takes up to 30 minutes, or two with `--quick`.
        The table names your hardware and model, and holds no text of yours.
    validations:
      required: true
  - type: textarea
    id: notes
    attributes:
      label: Anything else?
      description: Settings that you changed, or another server's table from `qmlxctl bench --url`.
