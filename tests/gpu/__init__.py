"""Stock frameworks on a real GPU."""
