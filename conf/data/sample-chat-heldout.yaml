path: seqtool:sample-chat-heldout.jsonl
name: sample-chat-heldout
