"""The public `View`, and the functions that make one."""
