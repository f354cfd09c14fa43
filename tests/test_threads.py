"""The multi-threaded code paths, which `OMP_NUM_THREADS=1` disables in all other tests."""

from contextlib import contextmanager
from threading import Barrier, Event, get_ident

import nibabel
import numpy as np
import pydicom
import pytest
import torch

import ctreg
from ctreg.ops.sampling import sample_normalized
from ctreg.threads import compute_once, locked_cached_property, map_parallel, run_parallel
from helpers import list_output_files

TIMEOUT_SECONDS = 60
OVERLAP_TIMEOUT_SECONDS = 0.2


@contextmanager
def use_torch_threads(thread_count):
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(original_count)


@pytest.fixture
def two_threads():
    with use_torch_threads(2):
        yield


def create_blocking_computation():
    """Create a function that blocks until it is called again or times out, and the list that records its calls."""
    calls, second_call = [], Event()

    def compute_value():
        calls.append(get_ident())
        if len(calls) > 1:
            second_call.set()
        second_call.wait(OVERLAP_TIMEOUT_SECONDS)
        return object()

    return compute_value, calls


def call_from_both_workers(function):
    """Call `function` in both worker threads simultaneously, and return both results."""
    barrier = Barrier(2, timeout=TIMEOUT_SECONDS)

    def run_job():
        barrier.wait()
        return function()

    return run_parallel(run_job, run_job)


def test_workers_run_concurrently_with_one_torch_thread_each_and_preserve_order(two_threads):
    barrier = Barrier(2, timeout=TIMEOUT_SECONDS)

    def get_worker_state(item):
        barrier.wait()
        return item, torch.get_num_threads(), torch.is_grad_enabled()

    assert map_parallel(get_worker_state, "abcd") == [(item, 1, False) for item in "abcd"]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("force_workers", [False, True])
def test_one_torch_thread_uses_workers_only_on_request(force_workers):
    with use_torch_threads(1):
        thread_ids = map_parallel(lambda _: get_ident(), range(2), force_workers)
    assert (get_ident() not in thread_ids) == force_workers


def test_exception_of_the_first_job_propagates_even_if_it_is_raised_last(two_threads):
    second_job_failed = Event()

    def run_first_job():
        second_job_failed.wait(TIMEOUT_SECONDS)
        raise KeyError

    def run_second_job():
        second_job_failed.set()
        raise ValueError

    with pytest.raises(KeyError):
        run_parallel(run_first_job, run_second_job)
    assert torch.get_num_threads() == 2


def test_compute_once_computes_once_for_concurrent_callers(two_threads):
    compute_value, calls = create_blocking_computation()
    cache = {}
    first, second = call_from_both_workers(lambda: compute_once(cache, "key", compute_value))
    assert first is second and len(calls) == 1


def test_locked_cached_property_computes_once_for_concurrent_callers(two_threads):
    compute_value, calls = create_blocking_computation()

    class Owner:
        @locked_cached_property
        def value(self):
            return compute_value()

    owner = Owner()
    first, second = call_from_both_workers(lambda: owner.value)
    assert first is second is owner.value and len(calls) == 1


@pytest.mark.parametrize("thread_count", [2, 4])
@pytest.mark.parametrize("shape", [(4, 6, 5), (3, 5, 7)], ids=["divisible", "padded"])
def test_sampling_is_independent_of_the_thread_count(shape, thread_count):
    generator = torch.Generator().manual_seed(0)
    data = torch.rand(1, 2, 9, 8, 7, generator=generator)
    coordinates = 2.4 * torch.rand(1, 3, *shape, generator=generator) - 1.2
    with use_torch_threads(1):
        expected = sample_normalized(data, coordinates)
    with use_torch_threads(thread_count):
        assert torch.equal(sample_normalized(data, coordinates), expected)


@pytest.fixture(scope="module")
def saved_results(half_scale_dicom_dataset, tmp_path_factory):
    """The result and the output directory of one registration, by torch thread count."""
    results = {}
    for thread_count in (1, 2):
        output_directory = tmp_path_factory.mktemp(f"threads_{thread_count}")
        with use_torch_threads(thread_count):
            result = ctreg.register(**half_scale_dicom_dataset.files, device="cpu", network=False)
            result.save(output_directory)
        results[thread_count] = result, output_directory
    return results


def read_output_arrays(directory):
    """Read the voxels of every NIfTI file and DICOM image under `directory`, by relative path."""
    arrays = {path: nibabel.load(path).get_fdata() for path in directory.rglob("*.nii.gz")}
    for path in directory.rglob("*.dcm"):
        dataset = pydicom.dcmread(path)
        if "PixelData" in dataset:
            arrays[path] = dataset.pixel_array * float(dataset.get("DoseGridScaling", 1))
    return {path.relative_to(directory): array for path, array in arrays.items()}


def test_registration_and_saved_files_are_equal_to_rounding_for_one_and_two_threads(saved_results):
    """The thread count changes the order of floating-point reductions, so the results are not bit-identical."""
    (expected, expected_directory), (result, directory) = saved_results[1], saved_results[2]
    assert result.verdict == expected.verdict
    assert np.allclose(result.displacement(), expected.displacement(), atol=0.01)
    assert list_output_files(directory) == list_output_files(expected_directory)
    arrays, expected_arrays = read_output_arrays(directory), read_output_arrays(expected_directory)
    assert arrays and arrays.keys() == expected_arrays.keys()
    for path, array in arrays.items():
        is_integer_hu = path.parts[0] in ("warped.nii.gz", "deformed_ct")
        assert np.abs(array - expected_arrays[path]).max() <= (1 if is_integer_hu else 0.1), path


def test_dicom_objects_written_concurrently_reference_each_other(saved_results):
    _, output_directory = saved_results[2]
    dose, registration, structures = (
        pydicom.dcmread(output_directory / f"{name}.dcm")
        for name in ("fixed_dose_on_moving", "registration", "deformed_ct_structures")
    )
    assert dose.ReferencedSpatialRegistrationSequence[0].ReferencedSOPInstanceUID == registration.SOPInstanceUID
    contour_image = structures.ROIContourSequence[0].ContourSequence[0].ContourImageSequence[0]
    slice_uids = {pydicom.dcmread(path).SOPInstanceUID for path in (output_directory / "deformed_ct").iterdir()}
    assert contour_image.ReferencedSOPInstanceUID in slice_uids
