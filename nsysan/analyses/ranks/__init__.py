"""Stragglers and collectives in a distributed job."""
