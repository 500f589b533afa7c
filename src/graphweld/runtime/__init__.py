"""Turns a partitioned model into a session, and runs it: lowering, static regions, host operators and control flow."""
