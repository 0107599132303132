"""The release number, in a module of its own so that the build can read it without importing."""

VERSION = "0.2.0"
