"""`qmlxctl doctor`."""

from typing import Annotated

import typer

from qmlxd.ctl import client
from qmlxd.ctl.output import AsJson, show

app = typer.Typer()


@app.command()
def doctor(
    name: Annotated[str | None, typer.Argument(help="Check only this model. A hub model is not downloaded.")] = None,
    check_restore: Annotated[bool, typer.Option("--check-restore", help="Also run the model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the config, the service, the disk and the model. Exits 1 if a check fails."""
    from qmlxd.ctl.doctor.checks import examine, examine_model, examine_other_version

    try:
        found = examine_model(name, check_restore) if name else list(examine(client.status_if_running(), check_restore))
    except client.VersionMismatchError as error:
        found = list(examine_other_version(error))
    show({"findings": [finding._asdict() for finding in found]}, as_json, "doctor:findings")
    raise typer.Exit(any(finding.status == "fail" for finding in found))
