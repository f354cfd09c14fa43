"""The experiments of both papers. Run `python -m experiments --help`."""
