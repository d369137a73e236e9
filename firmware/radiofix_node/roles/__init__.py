"""One module for each role, so that a node loads only its own. `role_types` has their interface."""
