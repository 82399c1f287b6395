"""The backend interface, and the choice between backends."""
