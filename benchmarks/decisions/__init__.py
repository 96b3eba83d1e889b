"""Compares wordings of a decision's prompt, on questions whose answers are known by construction."""
