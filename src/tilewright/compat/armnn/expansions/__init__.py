"""Each type of Arm NN layer in terms of the layers of our graph.

An expansion takes `apply`, the descriptor and the inputs, of which it reads only the shapes and the
types. It gives one result, or a tuple of them.
"""
