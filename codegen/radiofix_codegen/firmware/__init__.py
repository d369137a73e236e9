"""The firmware build: resolves imports, flattens the packages, folds constants and compiles each module."""
