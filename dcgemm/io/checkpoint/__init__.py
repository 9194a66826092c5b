"""What lets a run resume safely: the lease, the marker, the journal and fingerprints."""
