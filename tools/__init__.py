"""Build helpers shared by the Makefile, CI and pip."""
