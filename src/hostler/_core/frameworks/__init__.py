"""The only code that imports TensorFlow, Keras, PyTorch, JAX, KerasTuner or Horovod. It runs in workers.

`adapters` is the entry point, and there is one adapter module for each framework. `patches` holds all that depends on a
framework's internals, `experiments` the bases and engines of Experiments, and `tpu` TensorFlow's TPU support.
"""
