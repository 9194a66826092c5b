"""From sizes to a plan. Pure functions: nothing here does I/O or reads the environment."""
