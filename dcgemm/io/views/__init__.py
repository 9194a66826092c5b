"""Sources that slice, transpose, convert or weigh another source as it is read."""
