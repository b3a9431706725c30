path: seqtool:sample.jsonl
name: sample
