# llama.cpp's perplexity tool: one stream in whole chunks, each scored in its second half.
name: llama_cpp
window: 512
stride: null
bos: tokenizer
layout: chunks
join: "\n"
words: split
