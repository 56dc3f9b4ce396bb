"""The service around the engine, timed with an engine that does nothing."""
