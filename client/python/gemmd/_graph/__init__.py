"""Arrays, and the recording of ops on them. Nothing here knows of a client or a connection."""
