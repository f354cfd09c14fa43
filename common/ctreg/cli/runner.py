"""The components through which `python -m monai.bundle run` enters ctreg."""

import re
import sys
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple

from ctreg import configs
from ctreg.cli.arguments import exit_if_help_requested, read_cli_arguments
from ctreg.cli.process import configure_process
from ctreg.cli.terminal import run_job
from ctreg.options import Options, reject_unknown_options

RUNNER_OPTIONS = ("run_id", "init_id", "final_id", "meta_file", "config_file", "logging_file", "tracking", "args_file")
EXPRESSION_PREFIXES = ("$", "@", "%")


def _is_runner_process() -> bool:
    """Return whether this process is `python -m monai.bundle`, and not a Python program that calls the runner."""
    return getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None) == "monai.bundle.__main__"


def _validate_cli_arguments(config_directory: Path) -> None:
    """Answer `--help`, and reject an argument or a key of `--args_file` that is neither an option nor an entry."""
    arguments: dict[str, Any] = read_cli_arguments()
    if "config_file" in arguments:
        arguments["config_file"] = DefaultParseValue(arguments["config_file"])
    if "args_file" in arguments:
        arguments = ConfigParser.load_config_file(arguments["args_file"]) | arguments
    config_files = arguments.get("config_file")
    if config_files is None:
        return
    exit_if_help_requested(arguments, Path(ensure_tuple(config_files)[0].split(",")[0]))
    config = configs.include_base_config(ConfigParser.load_config_files(config_files), config_directory)
    known_names = [*config, *configs.get_options_class(config).get_declared_fields(), *RUNNER_OPTIONS]
    reject_unknown_options([re.split("::|#", name)[0] for name in arguments], known_names)


def read_options(options_class: str) -> Options:
    """Collect the config's options into an `options_class`, those of the command line verbatim unless expressions."""
    arguments = read_cli_arguments() if _is_runner_process() else {}
    overrides = {name: text for name, text in arguments.items() if not text.startswith(EXPRESSION_PREFIXES)}
    return configs.read_options(options_class, overrides)


def run_config(job_id: str, long_run: bool = False) -> None:
    """Build and run the job of the config that MONAI's runner is executing.

    Args:
        job_id: the config's entry that has a `run` method.
        long_run: whether the job processes many large scans, which calls for other allocator settings.
    """
    workflow = configs.find_calling_instance(ConfigWorkflow)
    if _is_runner_process():
        configure_process(long_run)
        _validate_cli_arguments(workflow.config_root_path)
    parser = workflow.parser
    if configs.BASE_KEY in parser.get():
        parser = ConfigParser(configs.include_base_config(parser.get(), workflow.config_root_path))
    run_job(parser.get_parsed_content(job_id))
