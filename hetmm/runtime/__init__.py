"""Runs products: the session, routing, jobs with their retries, balancing, report and trace."""
