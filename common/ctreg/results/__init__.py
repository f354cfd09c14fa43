"""Typed records of what a run measures, their JSON form, and the migrations from earlier releases."""
