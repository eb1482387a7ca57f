"""Carries out the planner's decisions, and tells it what happens."""
