"""Writes a model as one C99 header, by translating the integer code that a tag runs."""
