"""The model definition that the generator and the host share: types, anchor ids, validation and filter constants."""
