"""What the kinds of socket have in common, and the work that concerns all of a job's sockets at once."""
