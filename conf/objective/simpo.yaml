name: simpo
beta: null  # its own default, in place of a beta that a file gave another objective
