"""The page: one HTML file for each report, which needs no network and runs no script."""
