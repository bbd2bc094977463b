"""Connections, replicas, retries and buffers. It moves messages, and knows no operation."""
