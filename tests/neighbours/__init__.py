"""Quotas, other users, containers, and clients that are careless."""
