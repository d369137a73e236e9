"""Readers for users' tables: surveys and scans (`datasets`), and anchor and point lists (`position_tables`).

`table_loader` turns a file or a DataFrame into a `RawTable`. `columns` assigns a role to each column, and one module
for each quantity parses its values.
"""
