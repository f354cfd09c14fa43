"""The `ctreg` command: the runs of the installed bundles, without the paths of their configs.

torch and MONAI are imported only once a run starts.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import fire
import yaml
from fire.parser import DefaultParseValue

from ctreg.bundles import RUN_TARGET, get_bundle_root, list_bundle_names
from ctreg.cli.arguments import exit_if_help_requested, read_cli_arguments
from ctreg.cli.process import configure_process
from ctreg.errors import InputError


@dataclass(frozen=True)
class RunConfig:
    """One run of a bundle: its config file, and the arguments of `run_config` in it."""

    path: Path
    job_id: str
    long_run: bool


def find_runs() -> dict[str, dict[str, RunConfig]]:
    """Return the runs that the installed bundles' configs define, by run ID and then by bundle."""
    runs: dict[str, dict[str, RunConfig]] = {}
    for bundle in list_bundle_names():
        for path in sorted((get_bundle_root(bundle) / "configs").glob("*.yaml")):
            text = path.read_text(encoding="utf-8")
            for run_id, entry in yaml.safe_load(text).items() if RUN_TARGET in text else ():
                if isinstance(entry, dict) and entry.get("_target_") == RUN_TARGET:
                    run = RunConfig(path, entry["job_id"], entry.get("long_run", False))
                    runs.setdefault(run_id, {}).setdefault(bundle, run)
    return runs


def _create_command(run_id: str, runs_by_bundle: Mapping[str, RunConfig]) -> Callable[..., None]:
    def run_command(
        bundle: str = next(iter(runs_by_bundle)), *, overlays: str | Sequence[str] = (), **_: object
    ) -> None:
        bundle_root = get_bundle_root(bundle)
        if bundle not in runs_by_bundle:
            raise InputError(f"the bundle {bundle} has no run {run_id}; use {' or '.join(runs_by_bundle)}")
        from ctreg.cli.terminal import run_job
        from ctreg.configs import build_component, find_config_files, get_options_class, load_config

        run = runs_by_bundle[bundle]
        overlay_names = overlays.split(",") if isinstance(overlays, str) else overlays
        paths = find_config_files(bundle_root, [run.path, *overlay_names])
        arguments = {name: text for name, text in read_cli_arguments().items() if name not in ("bundle", "overlays")}
        exit_if_help_requested(arguments, run.path)
        options = get_options_class(load_config([run.path])).get_declared_fields()
        settings = {
            name.replace("#", "::"): text if name in options else DefaultParseValue(text)
            for name, text in arguments.items()
        }
        run_job(build_component(paths, run.job_id, settings))

    run_command.__doc__ = f"Run a bundle's {run_id}. `ctreg {run_id} BUNDLE --help` lists its options."
    return run_command


@fire.decorators.SetParseFn(str)
def pack_bundle(
    bundle: str, *, checkpoint: str = "", name: str = "", version: str = "", output_dir: str = "dist"
) -> None:
    """Write a bundle as an archive to share, unchanged or with your own weights.

    Args:
        bundle: the installed bundle.
        checkpoint: your model.pt; needs `name`.
        name: the name of your bundle.
        version: the version of your bundle; by default 1.0.0.
        output_dir: the directory that receives the archive.
    """
    from ctreg.packaging.archive import build_archive

    print(build_archive(bundle, output_dir, checkpoint, name, version))


def main() -> None:
    """Run the command in `sys.argv`."""
    runs = find_runs()
    requested_runs = runs.get(sys.argv[1], {}) if sys.argv[1:] else {}
    configure_process(long_run=any(run.long_run for run in requested_runs.values()))
    commands = {run_id: _create_command(run_id, runs_by_bundle) for run_id, runs_by_bundle in runs.items()}
    fire.Fire({**commands, "pack": pack_bundle}, name="ctreg")
