"""The domain types: scans, cases, points, structures, doses, plans and goals. Nothing here accesses files."""
