"""Rows that count as inliers although the fitted inlier density does not explain them."""
