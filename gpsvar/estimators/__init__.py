"""Estimators: a design and an outcome in, estimates out. They write no prose."""
