"""Turns a batch's input file into jobs."""
