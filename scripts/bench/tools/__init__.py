"""One module for each tool under test. Its `Tool` class lives in a worker process."""
