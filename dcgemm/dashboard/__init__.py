"""Shows jobs: a page and metrics on the scheduler, a report file, and logs. All read a run's events."""
