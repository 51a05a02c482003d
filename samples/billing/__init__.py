"""Subscription billing, on PostgreSQL alone."""
