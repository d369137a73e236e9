"""Fits a model to a survey, and chooses its hyperparameters by cross-validation over reference points.

Training works in local coordinates: metres from the survey's lower corner, with floors as indices into the sorted
floor numbers. RSSI arrays are scans x anchors in dBm, with NaN for a non-detection. A `training_mask` selects the
reference points that a cross-validation fold is fitted to.
"""
