"""The files that a finished run ships: the adapter, its model card and the report page."""
