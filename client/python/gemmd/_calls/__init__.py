"""Runs recordings over the transport, and turns the replies into arrays."""
