"""Registering a case with one bundle: read → register → check → propagate → measure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import monai
import torch

from ctreg.analysis.case_result import CaseResult
from ctreg.analysis.measurement import measure_case
from ctreg.api.cases import CaseSource
from ctreg.api.options import RegistrationOptions
from ctreg.api.result import Image, Result
from ctreg.bundles import get_bundle_root
from ctreg.configs import build_component, find_config_files
from ctreg.data.case import Case
from ctreg.devices import Stopwatch
from ctreg.errors import InputError
from ctreg.io.case_options import CaseOptions
from ctreg.io.checkpoint import Checkpoint
from ctreg.io.dicom.identity import create_identity
from ctreg.io.tensors import from_meta_tensor
from ctreg.quality.verdict import QualityCheck
from ctreg.registration.pipeline import Pipeline
from ctreg.results.provenance import Provenance
from ctreg.results.registration import RegistrationRecord
from ctreg.storage.digest import compute_digest, describe_component
from ctreg.version import __version__

OPTIONS_WITHOUT_EFFECT = ("dataset_dir", "output_dir", "checkpoint", "device")
"""The options that a fingerprint omits, since they change no result. It includes the weights by their content."""

IMAGE_OPTIONS = frozenset({"fixed", "moving", "fixed_labels", "moving_labels"})


def _convert_python_options(options: Mapping[str, object]) -> dict[str, object]:
    """Drop the options that are None, which selects their default, and convert image tensors to volumes."""
    if command_options := options.keys() & {"dataset_dir", "output_dir"}:
        raise InputError(
            f"there is no option {min(command_options)} here: this registers one pair, and the result has save()"
        )
    return {
        name: from_meta_tensor(value, name) if name in IMAGE_OPTIONS and not isinstance(value, str | Path) else value
        for name, value in options.items()
        if value is not None
    }


@dataclass(frozen=True, repr=False)
class Registrar:
    """A bundle's pipeline with its weights, loaded once for any number of pairs. `Registrar.load` builds one.

    Attributes:
        cases: the options, and the reader of the cases that they name.
        pipeline: computes the registration.
        quality_check: computes the verdict.
        weights: the network's checkpoint.
    """

    cases: CaseSource
    pipeline: Pipeline
    quality_check: QualityCheck
    weights: Checkpoint

    @classmethod
    def load(cls, bundle: str = "cbct_ct_vxmpp", overlays: Sequence[str | Path] = (), **options: object) -> Registrar:
        """Build a bundle's registrar from its configs, and load its weights.

        Args:
            bundle: the bundle's name.
            overlays: further configs, by name or path.
            **options: those of the inference command.
        """
        overlays = [overlays] if isinstance(overlays, str | Path) else overlays
        files = find_config_files(get_bundle_root(bundle), ["inference", *overlays])
        registrar: Registrar = build_component(files, "registrar", _convert_python_options(options))
        registrar.load_weights()
        return registrar

    @property
    def options(self) -> RegistrationOptions:
        """The options that apply to every pair."""
        return self.cases.options

    def load_weights(self) -> None:
        """Load the weights now, so that an invalid checkpoint stops a run instead of failing each of its cases."""
        _ = self.weights.network, self.pipeline.uncertainty and self.pipeline.uncertainty.model

    def __call__(self, fixed: Image | None = None, moving: Image | None = None, **options: object) -> Result:
        """Register one pair.

        Args:
            fixed: the fixed scan in HU; by default, the one that was passed to `load`.
            moving: the moving scan, likewise.
            **options: options of a single case, such as `fixed_labels` or `start`.
        """
        values = _convert_python_options({"fixed": fixed, "moving": moving, **options})
        run_option_names = self.options.get_declared_fields().keys() - {field.name for field in fields(CaseOptions)}
        if run_options := values.keys() & run_option_names:
            raise InputError(f"{min(run_options)} holds for every pair, so give it to Registrar.load")
        case_options = self.options.with_values(**values)
        return self.register(self.cases.read_case(case_options), case_options)

    @torch.no_grad()
    def register(
        self, case: Case, options: RegistrationOptions | None = None, stopwatch: Stopwatch | None = None
    ) -> Result:
        """Register, check and measure a case.

        Args:
            case: the scans and their annotations.
            options: those that `case` was read with; by default, the registrar's.
            stopwatch: times the stages; by default, a new one.
        """
        options = options or self.options
        stopwatch = stopwatch or Stopwatch(self.pipeline.device)
        registration = self.pipeline(case, stopwatch)
        with stopwatch("judge"):
            verdict = self.quality_check(registration)
        with stopwatch("carry"):
            case_result = CaseResult.from_registration(registration.case, registration, verdict)
        with stopwatch("measure"):
            measurements = measure_case(case_result)
        record = RegistrationRecord(
            **measurements.get_fields(),
            **self.get_provenance(options).get_fields(),
            seconds=stopwatch.seconds,
            identity=create_identity({"fixed": case.fixed, "moving": case.moving}, options.anonymous),
            initial_moving_to_fixed=case.initial_moving_to_fixed,
        )
        return Result(registration.transform, record, case_result, has_learn2reg_output=options.learn2reg)

    def get_provenance(self, options: RegistrationOptions) -> Provenance:
        """Return what produces a result with `options`: they, each component's settings, the versions and weights."""
        omitted_names = ["output_dir", *(options.get_identifying_options() if options.anonymous else ())]
        return Provenance(
            bundle=self.weights.bundle,
            settings=options.to_json_values(omitted_names)
            | {"device": str(self.pipeline.device)}
            | self.weights.settings,
            components={"pipeline": describe_component(self.pipeline), "judge": describe_component(self.quality_check)},
            versions={"ctreg": __version__, "monai": monai.__version__, "torch": str(torch.__version__)},
            weights_sha256=self.weights.sha256,
        )

    def compute_fingerprint(self, options: RegistrationOptions) -> str:
        """Return a digest of `options`, the content of their input files, the weights and each component's settings."""
        files, weights = options.get_input_files(), (self.weights.sha256, self.weights.description)
        settings = options.to_json_values([*files, *OPTIONS_WITHOUT_EFFECT])
        components = describe_component([self.pipeline, self.quality_check])
        return compute_digest(files, [settings, components, weights, __version__])


def register(
    fixed: Image, moving: Image, bundle: str = "cbct_ct_vxmpp", overlays: Sequence[str | Path] = (), **options: object
) -> Result:
    """Register two scans. For many pairs, use a `Registrar`, which loads the weights once.

    Args:
        fixed: the fixed scan in HU: a file, a DICOM directory or a MONAI tensor.
        moving: the moving scan, likewise.
        bundle: the bundle's name.
        overlays: further configs, by name or path.
        **options: those of the bundle's inference command, such as `refine=False`. Label maps may be tensors too.
    """
    return Registrar.load(bundle, overlays, **options)(fixed, moving)
