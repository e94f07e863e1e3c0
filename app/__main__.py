"""Runs the command line for `python -m picket.app`."""

from picket.app.cli.main import main

if __name__ == "__main__":
    main()
