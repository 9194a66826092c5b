"""Copies an array into other chunks or another order of axes."""
