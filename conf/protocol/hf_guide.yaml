# The transformers perplexity guide: all rows as one text; a window's first token is not scored.
name: hf_guide
window: null
stride: null
bos: tokenizer
layout: strided
join: "\n\n"
words: split
