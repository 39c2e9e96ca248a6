"""Sets the top-level `model` of a config file, and leaves every other byte of it as it is."""

import codecs
import json
import os
import shutil
import tempfile
from pathlib import Path

import tomlkit

from qmlxd.core.errors import UserError
from qmlxd.settings import settings

# UTF-32's little-endian mark begins as UTF-16's does.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def with_model(data: bytes, model: str) -> bytes:
    """Return a valid config's bytes with this `model`. If it has none, that becomes its first line."""
    mark = next((each for each in _BYTE_ORDER_MARKS if data.startswith(each)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark) or json.detect_encoding(data)
    text = data.removeprefix(mark).decode(encoding)
    document = tomlkit.parse(text)
    if "model" in document:
        document["model"] = model
        text = document.as_string()
    else:
        newline = "\r\n" if "\r\n" in text else "\n"
        text = f"model = {tomlkit.string(model).as_string()}{newline}{text}"
    return mark + text.encode(encoding)


def set_model(path: Path, model: str) -> None:
    """Replace the file whole, or the file that it links to, unless the daemon would refuse the result."""
    target = path.resolve()
    exists = target.exists()
    if exists and not os.access(target, os.W_OK):
        raise UserError(f"{target} is read-only; set model = {json.dumps(model)} at its top yourself")
    data = with_model(target.read_bytes() if exists else b"", model)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        new = Path(scratch, target.name)
        with new.open("wb") as output:
            output.write(data)
            output.flush()
            os.fsync(output.fileno())
        if exists:
            shutil.copymode(target, new)
        else:
            new.chmod(0o600)  # it may come to hold the API key
        try:
            settings.load({}, str(new), environ={})
        except UserError as error:
            raise UserError(f"{path} is left as it is: {str(error).removeprefix(f'{new}: ')}") from error
        new.replace(target)
