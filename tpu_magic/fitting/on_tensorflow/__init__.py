"""The ordinary and the fast path of Keras on TensorFlow."""
