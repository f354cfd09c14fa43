"""`python -m ctreg` is the `ctreg` command."""

from ctreg.cli.command import main

if __name__ == "__main__":
    main()
