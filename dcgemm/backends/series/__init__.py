"""Function series as a product of coefficients with powers."""
