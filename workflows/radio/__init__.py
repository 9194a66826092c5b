"""What the workflows of radio astronomy share, and the files that they read and write."""
