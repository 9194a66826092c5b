"""Whole jobs on the CPU, beside what a user would write."""
