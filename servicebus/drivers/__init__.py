"""Stores and transports share this code for connections and batches."""
