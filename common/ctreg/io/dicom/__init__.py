"""Read and write DICOM CT series, structure sets, doses, plans and spatial registrations."""
