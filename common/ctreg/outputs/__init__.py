"""The output files of each run: their names, how their content is computed, and how it is written."""
