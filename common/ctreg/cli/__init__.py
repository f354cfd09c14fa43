"""The command line: the only package that reads `sys.argv`, prints, exits or changes the process."""
