"""What `seqtool compare` computes from stored runs: paired differences, curves and best steps."""
