"""`qmlxctl doctor` and `report`."""

from typing import Annotated

import typer

from qmlxd.ctl.output import AsJson, draw, print_json

app = typer.Typer()


@app.command()
def doctor(
    name: Annotated[str | None, typer.Argument(help="Check only this model. A hub model is not downloaded.")] = None,
    check_restore: Annotated[bool, typer.Option("--check-restore", help="Also run the model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the config, the service, the disk and the model. Exits 1 if a check fails."""
    from qmlxd.ctl.doctor.checks import examine

    found = []
    for finding in examine(name, check_restore):
        found.append(finding)
        if not as_json:
            draw(finding, "doctor:finding")
    if as_json:
        print_json({"findings": [finding._asdict() for finding in found]})
    raise typer.Exit(any(finding.status == "fail" for finding in found))


@app.command()
def report(as_json: AsJson = False) -> None:
    """Print what a maintainer needs to know of a fault, as Markdown to paste. It uses no network.

    It holds no key, conversation text, session name or path: of a message, it keeps only qmlxd's own words.
    """
    from qmlxd.ctl.report.collect import collect
    from qmlxd.ctl.views.report import markdown

    if as_json:
        print_json(collect())
    else:
        print(markdown(collect()))
