"""Writes the log, the metrics and the OpenTelemetry spans from the records of finished requests."""
