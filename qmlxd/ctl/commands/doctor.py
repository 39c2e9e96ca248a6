"""`qmlxctl doctor`."""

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
