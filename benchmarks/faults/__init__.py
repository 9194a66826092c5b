"""The fault campaign: seeded jobs of every kind, with kills, freezes and torn files."""
