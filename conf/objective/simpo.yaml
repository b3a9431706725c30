name: simpo
beta: 2.0
