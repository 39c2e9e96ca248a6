name: Fault
description: Something fails, is slow, or gives a wrong result.
labels: [bug]
body:
  - type: markdown
    attributes:
      value: >-
        `qmlxctl doctor` may already name the cause. If the fault could expose a conversation or a key,
        report it privately, under this repository's Security tab.
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Quote any error. For a slow turn, add what `qmlxctl why` says, without private text.
    validations:
      required: true
  - type: textarea
    id: steps
    attributes:
      label: How can it be repeated?
      description: Name the client and its version, or give the request.
  - type: textarea
    id: report
    attributes:
      label: The output of `qmlxctl report`
      description: >-
        It works while the daemon is down, and holds no key or conversation text.
        If qmlxd did not install, give your chip, memory, and versions of macOS and Python.
    validations:
      required: true
