"""The functions that users call, with TensorFlow's signatures."""
