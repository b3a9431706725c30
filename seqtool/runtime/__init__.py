"""Ranks, collectives, durable files and stop signals."""
