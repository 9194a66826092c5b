"""Checks of the arguments that several public functions share."""
