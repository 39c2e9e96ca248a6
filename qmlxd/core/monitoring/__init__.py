"""What the daemon tells of itself: each request's progress, and the status."""
