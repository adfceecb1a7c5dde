"""Loops and conditionals as values, and the ways between them and TensorFlow graphs."""
