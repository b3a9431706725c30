"""What people see: the console, HTML pages and trackers."""
