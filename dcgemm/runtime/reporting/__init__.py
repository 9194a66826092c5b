"""What a job tells of itself: its events, and the progress, report and verdict that come of them."""
