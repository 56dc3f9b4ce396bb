"""Scheduling and scaling policies, as pure logic that reads no database and no clock."""
