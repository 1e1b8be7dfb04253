"""Capturing a step as a graph of ATen operators, and exact rewrites of that graph."""
