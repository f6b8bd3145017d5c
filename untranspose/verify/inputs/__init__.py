"""Test inputs: what a model takes, values to fill it with, a search for sizes that it accepts, and their edges."""
