"""The Python interface: registrars, results and the MONAI transform."""
