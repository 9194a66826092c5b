"""What happens to a finished sum: it is scaled and stored, or only a reduction of it is."""
