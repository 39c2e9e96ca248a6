"""Finds an installation's folders, config and models, and says what they hold."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from qmlxd.core.errors import UserError
from qmlxd.core.units import format_bytes
from qmlxd.ctl import client
from qmlxd.ctl.launchd import installed
from qmlxd.ctl.launchd.installed import Installed
from qmlxd.ctl.uninstall import own_files
from qmlxd.ctl.uninstall.own_files import Group
from qmlxd.models.downloads.pulled import PulledModels
from qmlxd.settings import paths, settings
from qmlxd.settings.settings import Settings
from qmlxd.store.disk.folder import read_info, trees_in
from qmlxd.util.system import volumes


class Remains:
    """What the service leaves, by its own flags and variables; with no service, what this shell's daemons leave.

    Make it while the plist is there, and before the hub's library is imported, which reads its variables once.
    """

    def __init__(self, service: Installed | None) -> None:
        self.service = service
        self.unreadable: list[str] = []  # why the last `groups` may have missed some files
        self._variables = service.variables if service else os.environ
        if service:
            service.apply_hub_variables(os.environ)
        with installed.folders_of(service):
            self._last_start = client.last_start()
            self._settings = self._load_settings()
            self.caches = self._find_caches()
            self._config = self._find_config()
            self._pulled = PulledModels(paths.pulled_dir())
            # Not a cache_dir of the user's choice, which may have been there before.
            self.own_folders = [paths.cache_dir(), paths.log_file().parent, paths.history_file().parent]
            self._former_caches = [paths.cache_dir(), Path(self._last_start.get("cache_dir") or paths.cache_dir())]

    def _load_settings(self) -> Settings | None:
        with suppress(UserError):  # a broken config must not stand in the way
            return self.service.settings() if self.service else settings.load({}, client.options.config)
        return None

    def _find_caches(self) -> list[Path]:
        last_used = self._last_start.get("cache_dir")
        if self._settings:
            configured = self._settings.cache_path
        else:
            flag = None
            with suppress(UserError):
                flag = self.service and self.service.flags().settings["cache_dir"]
            named = flag or self._variables.get("QMLXD_CACHE_DIR") or last_used
            configured = Path(named).expanduser() if named else paths.cache_dir()
        if self.service or not last_used or Path(last_used).resolve() == configured.resolve():
            return [configured]
        return [configured, Path(last_used)]  # which a flag named

    def _find_config(self) -> Path | None:
        with suppress(UserError):
            named = self.service.named_config() if self.service else client.options.config
            return settings.config_path(named, self._variables)
        return None

    def groups(self) -> list[Group]:
        """List qmlxd's files as they are now."""
        self.unreadable = []
        groups = []
        for root in self.caches:
            try:
                volumes.probe_volume(root)
                groups += own_files.in_cache(root, may_be_shared=root not in self.own_folders or root.is_symlink())
            except (UserError, OSError) as error:
                self.unreadable.append(str(error))
        with installed.folders_of(self.service):
            try:
                groups += own_files.in_state_and_logs()
            except OSError as error:
                self.unreadable.append(str(error))
        if self.service:  # a plist may have it in another log folder
            stderr = self.service.stderr_file
            is_listed = any(stderr in group.files for group in groups)
            if stderr.name == paths.stderr_file().name and stderr.is_file() and not (is_listed or stderr.is_symlink()):
                groups.append(Group("logs", stderr.parent, [stderr]))
        return groups

    def purge_command(self, cache: Path | None = None) -> str:
        """Return a command that finds these folders, or another cache, once the plist is gone."""
        variables = {name: value for name, value in self._variables.items() if paths.chooses_folders(name)}
        if cache or self.caches[-1] not in self.own_folders:
            variables["QMLXD_CACHE_DIR"] = str(cache or self.caches[-1])
        words = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return " ".join([*words, "qmlxctl service uninstall --purge"])

    def describe_kept(self) -> Iterator[str]:
        """Yield a line for the config, a cache that is no longer set, and each model on this disk."""
        from qmlxd.models.locate import is_hub_name
        from qmlxd.models.mtp import published_mtp  # these import the hub's library

        if self._config and self._config.exists():
            yield f"the config, {self._config}"
        yield from self._describe_former_caches()
        pulled = {model.name: model for model in self._pulled.read().models}
        named = [*pulled, *self._model_names()]
        seen = set()
        for name in dict.fromkeys([*named, *filter(None, map(published_mtp, named))]):
            record = pulled.get(name)
            place = _place_of(name, record.folder if record else None)
            if not place or place.resolve() in seen:
                continue
            seen.add(place.resolve())
            weights = [place] if place.is_file() else place.rglob("*")
            size = format_bytes(sum(file.stat().st_size for file in weights if file.is_file()))
            if record:
                yield f"the model {name}, {size}; to delete it: qmlxctl rm {name}"
            elif is_hub_name(name):
                yield f"the model {name}, {size}; to delete it: hf cache rm model/{name}"
            else:
                yield f"the model {name}, {size}"

    def _describe_former_caches(self) -> Iterator[str]:
        """Name what was left behind by a change of `cache_dir`. It is not removed, since another daemon may use it."""
        for root in sorted({root.resolve() for root in self._former_caches} - {root.resolve() for root in self.caches}):
            with suppress(UserError, OSError):
                volumes.probe_volume(root)
                if size := sum(group.num_bytes for group in own_files.in_cache(root, may_be_shared=True)):
                    yield f"another cache, {format_bytes(size)} in {root}; to delete it: {self.purge_command(root)}"

    def _model_names(self) -> Iterator[str]:
        """Yield the models that the settings name, and those that were served before."""
        if self._settings:
            yield from (each.model for each in self._settings.by_name().values())
            yield from filter(None, [self._settings.mtp_model])
        yield from filter(None, [self._last_start.get("model")])
        for root in self.caches:
            with suppress(UserError, OSError):
                volumes.probe_volume(root)
                yield from (info.model for info in map(read_info, trees_in(root)) if info)


def _place_of(name: str, pulled_to: str | None) -> Path | None:
    """Find a model or an MTP module on this disk."""
    from qmlxd.models.locate import locate_mtp, locate_on_disk  # as above

    with suppress(UserError):
        return locate_on_disk(name, pulled_to)
    with suppress(UserError):
        return locate_mtp(name, download=False)
    return None
