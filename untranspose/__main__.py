"""`python -m untranspose`."""

from untranspose.cli import main

if __name__ == "__main__":
    main()
