"""One module for each run. A workflow only connects readers, the registrar and outputs."""
