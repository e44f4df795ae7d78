"""Ordinary loops at middling sizes, where a wrong choice or a slow one would lose to NumPy."""
