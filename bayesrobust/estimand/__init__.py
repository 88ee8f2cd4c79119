"""Convert draws of the noise model to the reported posterior: the inliers' mean regression.

The noise model gives each row's outlier probability. `inlier_model` fits the plain model to the
inliers, `linearization` and `calibration` give that model sandwich intervals, and `reporting`
combines the two sets of draws. No information flows back to the noise model, so the result is a
cut posterior (Plummer 2015).
"""
