"""The operations. Each is one method that checks its arguments and records its ops."""
