"""Every private name of Keras, JAX, TensorFlow, Talos and Ray that this package uses."""
