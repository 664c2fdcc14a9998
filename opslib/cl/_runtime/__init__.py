"""Running a plan's steps on a queue."""
