"""Start-up: role selection, firmware rollback, crash handling, self-test and diagnostics."""
