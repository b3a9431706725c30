"""A session composes one command line, and has Hydra run its jobs.

`@hydra.main` would read sys.argv and exit the process, so this builds what that builds.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from seqtool.cli.flags import SearchPath
from seqtool.cli.grammar import escaped
from seqtool.cli.hydra_adapter.composed import Composed, to_yaml, typed_config
from seqtool.cli.hydra_adapter.messages import config_errors
from seqtool.cli.hydra_adapter.user_files import PACKAGED, UserFileLoader
from seqtool.cli.overrides import as_typed
from seqtool.cli.user_yaml import DECIDING_KEYS
from seqtool.cli.values import Groups
from seqtool.config import Config
from seqtool.errors import ConfigError

TaskFunction = Callable[[DictConfig], Any]  # Hydra calls it with each job's config.

SWEEP_RECORD = "multirun.yaml"


def _folder_number(index: int, *numbers: int) -> int:
    """Return the number of a job's folder. A sweeper plugin may run more jobs than were planned."""
    return numbers[index] if index < len(numbers) else index


ConfigStore.instance().store("schema", Config)
ConfigStore.instance().store(
    PACKAGED, yaml.safe_load((files("seqtool.conf") / "config.yaml").read_bytes())
)
# Hydra numbers jobs by their places, and lets only an interpolation name their folders.
OmegaConf.register_new_resolver("seqtool.nth", _folder_number, replace=True)


@contextmanager
def hydra_session(
    command: str, search_path: SearchPath, arguments: Sequence[str]
) -> Iterator[HydraSession]:
    """Set Hydra up for a command line with these `key=value` arguments, and reset it afterwards."""
    version.setbase("1.3")
    sources = create_config_search_path("pkg://seqtool.conf")
    for folder in reversed(search_path.folders):
        # Hydra would put it last, where a packaged file of the same name would silently win.
        sources.prepend("command-line", f"file://{folder.absolute()}")
    try:
        with config_errors():
            loader = UserFileLoader(sources, search_path.primary, arguments)
        hydra = Hydra(command, loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(hydra)
        yield HydraSession(hydra, loader, search_path.primary)
    finally:
        GlobalHydra.instance().clear()
        HydraConfig.instance().cfg = None


class HydraSession:
    """A session composes each config once. Hydra gets that same config when it runs the job."""

    def __init__(self, hydra: Hydra, loader: UserFileLoader, primary: str) -> None:
        self._hydra = hydra
        self._loader = loader
        self._primary = primary

    @property
    def groups(self) -> Groups:
        return self._loader.repository

    def with_users_groups(self, overrides: list[str]) -> list[str]:
        """Give each of the user's own groups a `+` exactly if the defaults list lacks it.

        So `experiment=a` and `+experiment=a` both work.
        """
        keys = [override.partition("=")[0].removeprefix("+") for override in overrides]
        groups = [key for key in keys if re.fullmatch(r"[\w-]+", key) and key not in DECIDING_KEYS]
        if not groups:
            return overrides
        for group in groups:
            if sum(override.startswith(f"+{group}=") for override in overrides) > 1:
                raise ConfigError(
                    f"+{group} is given twice. To combine them, write '+{group}=[first,second]'."
                )
        with config_errors():
            defaults = self._loader.compute_defaults_list(self._primary, [], RunMode.MULTIRUN)
        corrected = []
        for key, override in zip(keys, overrides, strict=True):
            if key in groups:
                override = override.removeprefix("+")
                if key not in defaults.overrides.known_choices:
                    override = f"+{override}"
            corrected.append(override)
        return corrected

    def compose(self, overrides: list[str], sweeping: bool) -> Composed:
        mode = RunMode.MULTIRUN if sweeping else RunMode.RUN
        with config_errors():
            config = self._loader.keep(self._primary, overrides, mode)
            return Composed(overrides, config, config.hydra.output_subdir)

    def plan_sweep(self, sweep: Composed) -> list[tuple[list[str], Config]]:
        """Return each job's arguments and config, so that a bad last job stops the first."""
        jobs = []
        with config_errors():
            parsed = OverridesParser.create(self._loader).parse_overrides(sweep.overrides)
            swept = [override for override in parsed if not override.is_hydra_override()]
            for overrides in BasicSweeper.split_arguments(swept, None)[0]:
                composed = self._loader.keep_job(sweep.config, overrides)
                jobs.append(
                    ([as_typed(override) for override in overrides], typed_config(composed))
                )
                # This gives `${now:...}` one value in all the jobs.
                OmegaConf.copy_cache(composed, sweep.config)
        return jobs

    def show_config(
        self, overrides: list[str], part: str, package: str | None, resolve: bool
    ) -> None:
        """Print `--cfg`. Hydra's own resolves in place, and would read a text's `${` twice."""
        with config_errors():
            composed = self._hydra.compose_config(self._primary, overrides, RunMode.RUN)
            HydraConfig.instance().set_config(composed)
            shown: Any = self._hydra.get_sanitized_cfg(composed, part)
            if package not in (None, "_global_"):
                shown = OmegaConf.select(shown, str(package))
                if shown is None:
                    raise ConfigError(f"--package: the config has no value at '{package}'.")
                if not OmegaConf.is_config(shown):
                    print(shown)
                    return
                print(f"# @package {package}")
            print(to_yaml(shown, resolve), end="")

    def show_info(self, overrides: list[str], topic: str) -> None:
        """Print `--info`. Hydra logs it, and after `| head` would give each line a traceback."""
        with config_errors(), redirect_stdout(io.StringIO()) as shown:
            self._hydra.show_info(topic, self._primary, overrides)
        print(shown.getvalue(), end="")

    def silence(self) -> None:
        """Keep Hydra's own log to its errors."""
        self._loader.hydra_settings["hydra_logging.handlers.console.level"] = "ERROR"

    def run(self, composed: Composed, task: TaskFunction, folder: str | None) -> Any:
        """Run the one job, and return what `task` returns. A `folder` replaces Hydra's own."""
        settings = self._loader.hydra_settings
        settings["output_subdir"] = None  # seqtool writes the job's record itself.
        if folder is not None:
            settings["run.dir"] = escaped(folder)
        return self._hydra.run(self._primary, task, composed.overrides).return_value

    def place_sweep(
        self, sweep: Composed, folder: str | None, numbers: Sequence[int] | None
    ) -> None:
        """Set a sweep's folder, and the numbers of its jobs' folders. None keeps Hydra's own."""
        settings = self._loader.hydra_settings
        settings["output_subdir"] = None  # seqtool writes the jobs' records itself.
        settings["mode"] = RunMode.MULTIRUN
        if folder is not None:
            settings["sweep.dir"] = escaped(folder)
        if numbers is not None:
            listed = ",".join(map(str, numbers))
            settings["sweep.subdir"] = f"${{seqtool.nth:${{hydra.job.num}},{listed}}}"
        self._loader.apply_hydra_settings(sweep.config)

    def run_sweep(self, sweep: Composed, task: TaskFunction) -> list[Any]:
        """Run the jobs, and return what `task` returns for each."""
        HydraConfig.instance().set_config(sweep.config)  # A launcher's settings may refer to it.
        with _without_sweep_record():
            batches = self._hydra.multirun(self._primary, task, sweep.overrides)
        results = []
        for batch in batches or []:  # A sweeper plugin may return nothing.
            results += [job.return_value for job in batch]
        return results


@contextmanager
def _without_sweep_record() -> Iterator[None]:
    """Keep a sweeper from writing SWEEP_RECORD over another's file. Hydra has no such setting."""
    original = vars(OmegaConf)["save"]
    save = OmegaConf.save

    def save_others(config: Any, f: Any, resolve: bool = False) -> None:
        if not isinstance(f, str | Path) or Path(f).name != SWEEP_RECORD:
            save(config, f, resolve)

    OmegaConf.save = staticmethod(save_others)  # type: ignore[method-assign]
    try:
        yield
    finally:
        OmegaConf.save = original  # type: ignore[method-assign]
