"""Guided collection of surveys and walks, and their storage. It does not depend on the web package."""
