"""Normalization, agreement, calibration and statistics, in NumPy.

Shapes: N images, C classes, B backbones, D features, T templates. Rates are fractions; only tables use percent.
"""
