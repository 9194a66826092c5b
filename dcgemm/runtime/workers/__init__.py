"""What a job knows of its workers, and what it holds on each of them."""
