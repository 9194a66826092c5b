"""What is made of several products and maps: contractions, covariances and factorisations."""
