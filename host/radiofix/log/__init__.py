"""The log of fixes. This package holds all SQL: the schema, queries, retention, erasure and migrations."""
