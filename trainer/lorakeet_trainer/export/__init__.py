"""From a finished run to something that a server loads."""
